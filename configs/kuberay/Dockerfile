# The image of every pod. From the checkout's root:
#
#   docker build -f configs/kuberay/Dockerfile -t REGISTRY/lockstep .
#
# The full Python image has the compiler that Triton needs at run time, and wget for KubeRay's probes.
FROM python:3.12-bookworm

COPY . /opt/lockstep
RUN pip install --no-cache-dir /opt/lockstep && useradd --create-home --uid 1000 lockstep

ENV RAY_ROTATION_MAX_BYTES=33554432 \
    RAY_ROTATION_BACKUP_COUNT=2 \
    RAY_worker_niceness=0 \
    RAY_memory_monitor_refresh_ms=0 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=""
USER 1000
WORKDIR /home/lockstep
