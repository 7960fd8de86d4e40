"""Starloom's Airflow provider. Import from its modules, such as `flows` and `jobs`."""
