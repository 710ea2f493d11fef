# From the repository's root:
#
#   docker build --file deploy/Dockerfile --target gpu --tag embedshard:0.2.0-gpu .
#
# `gpu` and `cpu` hold the server and the CLI; `trainer` holds PyTorch, the client and the examples.

# Debian 12 or Ubuntu 24.04. The programs are built on it and run on it.
ARG BASE_IMAGE=docker.io/library/debian:12-slim
# Only its /usr/local/cuda is used, and only to build: the CUDA runtime is linked statically.
ARG CUDA_IMAGE=docker.io/nvidia/cuda:13.0.0-devel-ubuntu24.04

FROM ${CUDA_IMAGE} AS cuda

FROM ${BASE_IMAGE} AS toolchain
WORKDIR /src
COPY scripts/setup scripts/
RUN scripts/setup programs

FROM toolchain AS build-cpu
COPY . .
RUN --mount=type=cache,target=/root/.cache/ccache \
    deploy/build-programs /out -DEMBEDSHARD_CUDA=OFF

FROM toolchain AS cuda-toolchain
COPY --from=cuda /usr/local/cuda/ /usr/local/cuda/
COPY . .

FROM cuda-toolchain AS build-gpu
ARG ARCHITECTURES=release
RUN --mount=type=cache,target=/root/.cache/ccache \
    deploy/build-programs /out -DEMBEDSHARD_CUDA=ON "-DCMAKE_CUDA_ARCHITECTURES=${ARCHITECTURES}"

FROM cuda-toolchain AS build-wheel
ARG ARCHITECTURES=release
RUN --mount=type=cache,target=/root/.cache/ccache \
    apt-get -q update && apt-get -q install --yes --no-install-recommends make && \
    make wheel CUDA=ON "ARCHITECTURES=${ARCHITECTURES}"

FROM ${BASE_IMAGE} AS user
RUN groupadd --gid 10001 embedshard && \
    useradd --uid 10001 --gid 10001 --no-create-home --no-log-init embedshard && \
    install -d --owner=10001 --group=10001 /var/lib/embedshard

FROM user AS trainer
RUN --mount=type=bind,from=build-wheel,source=/src/dist,target=/mnt \
    apt-get -q update && apt-get -q install --yes --no-install-recommends python3-venv && \
    apt-get clean && rm -rf /var/lib/apt/lists/* && \
    python3 -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir /mnt/*.whl prometheus-client torch tqdm
COPY examples/pytorch /opt/examples
ENV PATH=/opt/venv/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001

# The server refuses to start on these addresses until it is given credentials, or --insecure.
# Of two flags with one name, the later holds.
FROM user AS server
EXPOSE 7470 9470
HEALTHCHECK --interval=10s --timeout=8s --start-period=60s \
    CMD ["embedshard", "health", "--addresses=127.0.0.1:8470"]
ENTRYPOINT ["embedshard-server", "--listen=0.0.0.0:7470", "--metrics_listen=0.0.0.0:9470", \
    "--health_listen=127.0.0.1:8470", "--checkpoint_dir=/var/lib/embedshard"]

FROM server AS cpu
RUN --mount=type=bind,from=build-cpu,source=/out,target=/mnt \
    apt-get -q update && xargs apt-get -q install --yes --no-install-recommends </mnt/packages && \
    apt-get clean && rm -rf /var/lib/apt/lists/* && cp -r /mnt/bin /mnt/lib /usr/local/
USER 10001:10001

FROM server AS gpu
RUN --mount=type=bind,from=build-gpu,source=/out,target=/mnt \
    apt-get -q update && xargs apt-get -q install --yes --no-install-recommends </mnt/packages && \
    apt-get clean && rm -rf /var/lib/apt/lists/* && cp -r /mnt/bin /mnt/lib /usr/local/
# GKE mounts the driver there, and does not tell the loader.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
