# The daemon alone. NVIDIA's container toolkit mounts the driver's library when it starts.
# Without the toolkit (`--gpus`), perfd works but has no GPU readings.
#
# The image has no torch and no CUDA. perfd adds about 35 MB, as measured with CPython 3.11.
# It works with `--read-only --cap-drop all`. It runs any command, as in `docker run perfd simulate`.
# With records, `docker exec perfd perfd runs` lists them.

# Choose another base image with `--build-arg BASE=...`.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
WORKDIR /source
COPY pyproject.toml setup.py README.md ./
COPY grafana grafana
COPY perfd perfd
RUN python -m venv --without-pip /opt/perfd \
    && pip --python /opt/perfd/bin/python install --no-cache-dir .
COPY deploy/docker/ /opt/perfd/bin/
RUN chmod -R a+rX /opt/perfd

FROM ${BASE}
COPY --from=build /opt/perfd /opt/perfd
# For --records. A volume that is mounted here takes this folder's owner.
RUN install -d -o 65534 -g 65534 /var/lib/perfd
# The capability `utility` is NVML.
ENV PATH=/opt/perfd/bin:$PATH \
    PERFD_LISTEN=0.0.0.0:9473 \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=utility
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65534:65534
EXPOSE 9473
# This asks /healthz. It passes without GPUs, and works with TLS and tokens.
# With podman, build with `--format docker` to keep it.
HEALTHCHECK --interval=30s --timeout=10s --start-period=10s \
    CMD ["python", "/opt/perfd/bin/healthcheck.py"]
ENTRYPOINT ["sh", "/opt/perfd/bin/entrypoint.sh"]
CMD ["serve"]
