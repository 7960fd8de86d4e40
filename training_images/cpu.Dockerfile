# Workers without a GPU, and `starloom serve`. From the repository's root:
#   docker build -f training_images/cpu.Dockerfile -t starloom-cpu:0.4.0 .
FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/starloom/bin:$PATH
# Kernels are compiled for any x86-64 processor with AVX2, and not for the one that builds the image.
ENV NUMBA_CACHE_DIR=/opt/starloom/kernels NUMBA_CPU_NAME=x86-64-v3 NUMBA_CPU_FEATURES=""

FROM base AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make
WORKDIR /source
COPY pyproject.toml requirements.txt training_images/install-libraries.sh ./
RUN ./install-libraries.sh /opt/starloom serving
COPY . .
RUN training_images/install-starloom.sh /opt/starloom && training_images/install-training.sh /opt/starloom

FROM base
COPY --from=build /opt/starloom /opt/starloom
RUN useradd --uid 50000 --create-home starloom
USER 50000
