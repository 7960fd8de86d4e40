#!/bin/sh
# install-libraries.sh FOLDER EXTRA...
# Makes a virtual environment with the locked libraries of Starloom's extras. Run it in the repository's root.
set -eu
folder=$1
shift
"${PYTHON:-python3}" -m venv "$folder"
"$folder/bin/pip" install --quiet --no-cache-dir uv
# shellcheck disable=SC2046
"$folder/bin/uv" pip install --quiet --python "$folder/bin/python" --compile-bytecode \
  --constraints requirements.txt --requirements pyproject.toml $(printf -- '--extra %s ' "$@") hatchling
