"""Starloom's Airflow provider. Import from the modules: `flows`, `jobs`, `catalog`, `sensors` and `hook`."""
