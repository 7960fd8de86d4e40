"""One example DAG for each flow."""
