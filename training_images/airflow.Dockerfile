# Airflow with Starloom's provider, and the server. From the repository's root:
#   docker build -f training_images/airflow.Dockerfile -t starloom-airflow:0.4.0 .
FROM apache/airflow:3.3.2-python3.11
COPY --chown=airflow:root . /tmp/source
RUN pip install --no-cache-dir "apache-airflow==${AIRFLOW_VERSION}" pyarrow /tmp/source

# The server has libraries of its own, so that Airflow's providers keep the versions that they need.
USER root
RUN install --directory --owner airflow /opt/starloom
USER airflow
RUN cd /tmp/source \
 && UV_NO_CACHE=1 training_images/install-libraries.sh /opt/starloom server \
 && training_images/install-starloom.sh /opt/starloom \
 && ln --symbolic --force /opt/starloom/bin/starloom "$(command -v starloom)"
