# docs/docker.md says how to run the image, and what has been tried.
#
#   docker build -t hvdtrain .
#   docker build -t hvdtrain:cpu --build-arg DEVICE=cpu .
#
# CUDA, cuDNN and NCCL are the ones that the pinned torch brings, so they cannot differ from it. The driver is the host's.

# Debian's versions are not pinned (DL3008), since its mirrors drop each one at the next security update.
# hadolint global ignore=DL3008

FROM debian:bookworm-slim AS base
# g++ and Python's headers are for --compile. The verbs libraries let NCCL use InfiniBand.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates g++ ibverbs-providers libibverbs1 openmpi-bin openssh-client openssh-server python3 python3-dev \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_*
ENV PATH=/opt/venv/bin:/usr/local/nvidia/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin


FROM base AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        cmake libopenmpi-dev make python3-venv \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
# pip reads this. Given PyTorch's index of CPU builds, it leaves CUDA's libraries out of a CPU image.
ARG PIP_EXTRA_INDEX_URL
COPY constraints.txt ./
RUN python3 -m venv /opt/venv && pip install --no-cache-dir --requirement constraints.txt

COPY pyproject.toml setup.py README.md LICENSE ./
COPY hvdtrain hvdtrain
ARG EXTRAS=timm,transformers,wandb,mlflow,onnx,heic,imagecodecs,torchcodec,s3,gcs,azure,hub
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt ".[$EXTRAS]"

ARG DEVICE=gpu
COPY docker/install-horovod.sh ./
RUN ./install-horovod.sh "$DEVICE"


FROM base
ARG UID=1000
RUN useradd --create-home --uid "$UID" --shell /bin/bash --password '*' trainer \
    && install --directory --owner trainer /work /home/trainer /home/trainer/.cache \
    && install --directory --owner trainer --mode 1777 /home/trainer/.cache/hvdtrain
# A container that runs under another user id has no home of its own, so the cache is named, and any user can write to it.
ENV HVDTRAIN_CACHE=/home/trainer/.cache/hvdtrain
COPY --from=build /opt/venv /opt/venv
COPY docker/ssh_config /etc/ssh/ssh_config.d/hvdtrain.conf
COPY docker/sshd_config /etc/ssh/sshd_config
COPY docker/entrypoint.py /opt/entrypoint.py
# NVIDIA's runtime adds GPUs only to an image that asks for them. Some Kubernetes services mount the driver in
# /usr/local/nvidia. Without `video`, nvJPEG has no hardware decoder for --gpu-decode.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility,video \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 LANG=C.UTF-8
USER $UID
WORKDIR /work
ENTRYPOINT ["python", "/opt/entrypoint.py"]
CMD ["hvdtrain", "doctor"]
