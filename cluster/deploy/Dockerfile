# algoray with the CUDA builds of both frameworks. Build it in the root of algoray's checkout:
#   docker build -f Dockerfile -t REGISTRY/algoray .
# The CUDA 13 libraries come as Python packages; the host needs driver 580 or later, and
# NVIDIA's container toolkit.
FROM python:3.11-slim-bookworm

# torch.compile needs a compiler; Ray's launcher and KubeRay need the rest.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client procps rsync sudo wget \
    && rm -rf /var/lib/apt/lists/*

# Dockerfile.dockerignore, beside this file, keeps .venv and results out.
COPY . /opt/algoray
RUN pip install --no-cache-dir "/opt/algoray[cuda,workloads]" \
    boto3 cryptography google-api-python-client

ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=off \
    RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=140 \
    RAY_worker_niceness=0
WORKDIR /workspace
