"""Pages and links inside Airflow."""
