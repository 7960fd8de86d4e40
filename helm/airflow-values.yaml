# Values for the official Airflow chart, apache-airflow/airflow. Add the image's repository, and your DAGs:
#   helm install airflow apache-airflow/airflow -f helm/airflow-values.yaml --set images.airflow.repository=…
airflowVersion: 3.3.2
images:
  airflow:
    # Built from training_images/airflow.Dockerfile.
    tag: 0.4.0

# Tasks only submit a job and defer, and the triggerer waits for it.
executor: LocalExecutor
triggerer:
  enabled: true

config:
  core:
    # Or a DAG file without the word "airflow" in it is skipped.
    dag_discovery_safe_mode: "False"

# A Secret that you make. Its `connection` is like this, with a user's token:
#   {"conn_type": "starloom", "host": "http://starloom-server.starloom:8585", "password": "…"}
secret:
  - {envName: AIRFLOW_CONN_STARLOOM_DEFAULT, secretName: starloom-connection, secretKey: connection}

# For Starloom's pages, which act as each visitor. No other part of Airflow may have this administrator's token.
apiServer:
  env:
    - {name: STARLOOM_URL, value: "http://starloom-server.starloom:8585"}
    - name: STARLOOM_TOKEN
      valueFrom: {secretKeyRef: {name: starloom-pages, key: token}}

# The chart would make the user "admin" with the password "admin".
createUserJob:
  enabled: false
webserver:
  defaultUser:
    enabled: false
