#!/bin/sh
# install-training.sh FOLDER
# Builds Horovod, and compiles the Numba kernels into $NUMBA_CACHE_DIR so that no pod has to.
set -eu
"$1/bin/starloom" install-horovod
rm -rf "${NUMBA_CACHE_DIR:?}"
"$1/bin/python" -P -m starloom.worker.warming
# Numba reads no cache that it cannot write to.
chmod -R a+rwX "$NUMBA_CACHE_DIR"
