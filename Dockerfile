# PyPI's torch brings its own CUDA libraries, so a plain Python image runs on GPUs (docker run --gpus all) and on CPUs.
ARG BASE_IMAGE=python:3.11-slim-bookworm
FROM ${BASE_IMAGE}

ENV PATH=/opt/gspo/bin:$PATH HF_HOME=/cache HOME=/home/gspo USER=gspo PYTHONUNBUFFERED=1

# Triton builds a small launcher for its GPU kernels on first use. The sandbox needs libseccomp.
# Without libibverbs and its drivers, NCCL falls back from InfiniBand to TCP between machines, with no warning.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libseccomp2 libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

# The dependencies alone, so that a change to the code reuses this layer.
COPY pyproject.toml constraints.txt /src/
RUN python3 -m venv /opt/gspo \
    && python -c "import tomllib; p = tomllib.load(open('/src/pyproject.toml', 'rb'))['project']; \
print(*p['dependencies'], *p['optional-dependencies']['qlora'], sep='\n')" > /src/requirements.txt \
    && pip install --no-cache-dir -c /src/constraints.txt -r /src/requirements.txt

COPY README.md /src/
COPY configs /src/configs
COPY gspo_trainer /src/gspo_trainer
# Open to every user, for `docker run --user`.
RUN pip install --no-cache-dir --no-deps /src \
    && useradd --uid 1000 --create-home gspo \
    && install -d -m 1777 /home/gspo /workspace /workspace/runs /cache

USER 1000
WORKDIR /workspace
VOLUME ["/workspace/runs", "/cache"]
# The exec form makes the trainer process 1, so `docker stop` reaches it and it saves.
ENTRYPOINT ["gspo-train"]
