#!/bin/sh
# install-starloom.sh FOLDER
# Installs Starloom itself into what install-libraries.sh made. Run it in the repository's root.
set -eu
"$1/bin/uv" pip install --quiet --python "$1/bin/python" --no-cache --no-deps --no-build-isolation --reinstall .
package=$("$1/bin/python" -P -c 'import starloom; print(*starloom.__path__)')
# Numba knows a kernel's source by its time of change, of which an image keeps only whole seconds.
find "$package" -name '*.py' -exec touch --date "@$(date +%s)" {} +
"$1/bin/python" -m compileall -q "$package"
