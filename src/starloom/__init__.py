"""Starloom: a training platform on Apache Airflow."""

__version__ = "0.4.0"
