# Two images: `--target server` has no PyTorch, and `--target worker` has vLLM and no Django.
FROM python:3.11-slim-bookworm AS base
ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# The sandbox for Python rewards.
RUN apt-get update && apt-get install --yes --no-install-recommends bubblewrap libseccomp2 && rm -rf /var/lib/apt/lists/*
RUN useradd --create-home --uid 1000 tuneyard \
    && install --directory --owner tuneyard /var/lib/tuneyard /var/cache/models
WORKDIR /app

FROM base AS server
COPY . .
RUN pip install --constraint requirements.txt '.[server]'
USER tuneyard
EXPOSE 8000
CMD ["tuneyard", "server", "--host", "0.0.0.0"]

# GGUF exports are quantised and checked with it, on the CPU.
FROM mambaorg/micromamba:2 AS llama.cpp
USER root
RUN micromamba create --yes --prefix /opt/llama.cpp --channel conda-forge 'llama.cpp=9222=cpu*'

FROM base AS worker
COPY --from=llama.cpp /opt/llama.cpp /opt/llama.cpp
RUN ln --symbolic /opt/llama.cpp/bin/llama-* /usr/local/bin/
# Triton and torch.compile build on first use. PyTorch's wheels bring CUDA 13, for which the host needs driver 580.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY requirements.txt .
# vLLM's dependencies need older releases of these two than the tests ran with.
RUN grep --invert-match --extended-regexp '^(numpy|opentelemetry-.*)==' requirements.txt > constraints.txt \
    && pip install --constraint constraints.txt torch
COPY . .
RUN pip install --constraint constraints.txt '.[vllm]'
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER tuneyard
CMD ["tuneyard", "worker"]
