# From the root of the checkout:  docker build -f deploy/Dockerfile -t clearline .
FROM python:3.11-slim-bookworm

# `cuda` brings CUDA and cuDNN. For a small image that uses only the CPU: --build-arg EXTRAS=s3
ARG EXTRAS=cuda,s3

WORKDIR /opt/clearline
COPY pyproject.toml README.md ./
COPY actors actors
# Ray asks cloud metadata addresses who hosts it, unless it finds ray_bootstrap_config.yaml at home.
RUN pip install --no-cache-dir ".[${EXTRAS}]" \
    && useradd --create-home --uid 1000 clearline \
    && install --directory --owner clearline /site \
    && echo '{}' > /home/clearline/ray_bootstrap_config.yaml

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    ORT_DISABLE_TELEMETRY=1 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:0 \
    CLEARLINE_SITE=/site/site.toml

USER 1000
WORKDIR /site
HEALTHCHECK --interval=60s --timeout=30s --start-period=300s CMD ["clearline", "status"]
CMD ["clearline", "run"]
