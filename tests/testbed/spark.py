"""Real Spark, for checking that Starloom reads what it writes. It has a virtual environment of its own."""

import os

from tests.testbed import programs


def spark_submit():
    return programs.spark_venv() / "bin/spark-submit"


def environment():
    """The whole environment for `spark_submit()`: this process's, and what Spark needs on top."""
    venv = programs.spark_venv()
    [spark_home] = venv.glob("lib/python*/site-packages/pyspark")
    return os.environ | {
        "JAVA_HOME": str(programs.JAVA_HOME),
        "PYSPARK_DRIVER_PYTHON": str(venv / "bin/python"),
        "PYSPARK_PYTHON": str(venv / "bin/python"),
        "SPARK_HOME": str(spark_home),
        # Spark otherwise searches the interfaces for an address that is not loopback.
        "SPARK_LOCAL_IP": "127.0.0.1",
    }
