# Workers with a GPU. From the repository's root:
#   docker build -f training_images/gpu.Dockerfile -t starloom-gpu:0.4.0 .
# TensorFlow is built for CUDA 12 and cuDNN 9. These images of NVIDIA's hold both, and NCCL.
ARG CUDA=12.8.1

FROM nvidia/cuda:${CUDA}-cudnn-devel-ubuntu24.04 AS base
# XLA compiles with ptxas while a job runs, so the last stage needs the toolkit too.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends python3 python3-venv libibverbs1 librdmacm1 ibverbs-providers ibverbs-utils \
 && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/starloom/bin:$PATH
# Kernels are compiled for any x86-64 processor with AVX2, and not for the one that builds the image.
ENV NUMBA_CACHE_DIR=/opt/starloom/kernels NUMBA_CPU_NAME=x86-64-v3 NUMBA_CPU_FEATURES=""

FROM base AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-dev
ENV HOROVOD_GPU_OPERATIONS=NCCL HOROVOD_NCCL_LINK=SHARED HOROVOD_BUILD_CUDA_CC_LIST=70,75,80,86,89,90
WORKDIR /source
COPY pyproject.toml requirements.txt training_images/install-libraries.sh ./
RUN ./install-libraries.sh /opt/starloom serving
COPY . .
RUN training_images/install-starloom.sh /opt/starloom && training_images/install-training.sh /opt/starloom \
 && python -c 'import horovod.tensorflow as horovod; assert horovod.nccl_built()'

FROM base
COPY --from=build /opt/starloom /opt/starloom
RUN useradd --uid 50000 --create-home starloom
USER 50000
