# Any Debian with Python 3.11 or newer and its venv module will do.
ARG BASE=python:3.11.13-slim-bookworm

FROM ${BASE} AS build
ARG EXTRAS=gpu,can,lidar,ros
ENV PATH=/opt/sensorloop/bin:$PATH NUMBA_CACHE_DIR=/opt/sensorloop/kernels
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY clients clients
COPY services services
# Behind a proxy that has its own authority, pass that as the build secret `ca`.
RUN --mount=type=secret,id=ca \
    if [ -f /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca; fi \
    && python3 -m venv /opt/sensorloop \
    && pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]" \
    && pip uninstall --yes pip setuptools
# Numba reads its cache only where it can write, and the containers run as whoever owns the data.
RUN python -m sensorloop_cli.warm_up && chmod -R a+rwX "$NUMBA_CACHE_DIR"

FROM ${BASE}
COPY --from=build /opt/sensorloop /opt/sensorloop
ENV PATH=/opt/sensorloop/bin:$PATH NUMBA_CACHE_DIR=/opt/sensorloop/kernels \
    HOME=/tmp PYTHONUNBUFFERED=1
USER 1000:1000
WORKDIR /tmp
ENTRYPOINT ["sensorloop"]
CMD ["up"]
