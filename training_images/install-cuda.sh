#!/bin/sh
# install-cuda.sh FOLDER
# Adds the CUDA libraries that the locked TensorFlow asks for. Those in NVIDIA's images may be older.
# Their files are linked into FOLDER/cuda, for the loader and for Horovod's build. Run it in the repository's root.
set -eu
"$1/bin/uv" pip install --quiet --python "$1/bin/python" --constraints requirements.txt 'tensorflow[and-cuda]'
libraries=$("$1/bin/python" -c 'import nvidia; print(*nvidia.__path__)')
mkdir -p "$1/cuda/lib"
ln --symbolic --force "$libraries"/*/lib/*.so.* "$1/cuda/lib"
ln --symbolic --force libnccl.so.2 "$1/cuda/lib/libnccl.so"
ln --symbolic --force --no-dereference "$libraries/nccl/include" "$1/cuda/include"
