# Workers with a GPU. From the repository's root:
#   docker build -f training_images/gpu.Dockerfile -t starloom-gpu:0.4.0 .
# TensorFlow is built for CUDA 12.
ARG CUDA=12.8.1

FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-dev python3-venv
WORKDIR /source
COPY pyproject.toml requirements.txt training_images/install-libraries.sh training_images/install-cuda.sh ./
RUN ./install-libraries.sh /opt/starloom serving && ./install-cuda.sh /opt/starloom
COPY . .
# Kernels are compiled for any x86-64 processor with AVX2, and not for the one that builds the image.
ENV NUMBA_CACHE_DIR=/opt/starloom/kernels NUMBA_CPU_NAME=x86-64-v3 NUMBA_CPU_FEATURES=""
ENV HOROVOD_GPU_OPERATIONS=NCCL HOROVOD_NCCL_LINK=SHARED HOROVOD_NCCL_HOME=/opt/starloom/cuda \
    HOROVOD_BUILD_CUDA_CC_LIST=70,75,80,86,89,90 LD_LIBRARY_PATH=/opt/starloom/cuda/lib:$LD_LIBRARY_PATH
RUN training_images/install-starloom.sh /opt/starloom && training_images/install-training.sh /opt/starloom \
 && /opt/starloom/bin/python -c 'import horovod.tensorflow as horovod; assert horovod.nccl_built()'

FROM nvidia/cuda:${CUDA}-base-ubuntu24.04
RUN apt-get update \
 && apt-get install --yes --no-install-recommends python3 libibverbs1 librdmacm1 ibverbs-providers ibverbs-utils \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 50000 --create-home starloom
COPY --from=build /opt/starloom /opt/starloom
ENV NUMBA_CACHE_DIR=/opt/starloom/kernels NUMBA_CPU_NAME=x86-64-v3 NUMBA_CPU_FEATURES="" \
    PATH=/opt/starloom/bin:$PATH LD_LIBRARY_PATH=/opt/starloom/cuda/lib:$LD_LIBRARY_PATH
USER 50000
