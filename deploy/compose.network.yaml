# docker compose -f compose.yaml -f deploy/compose.network.yaml up
#
# Opens gRPC and REST to the network, behind TLS and the token. Redis, Prometheus and Grafana stay
# on loopback. docs/access.md says what a client needs.
x-guarded: &guarded
  environment:
    SENSORLOOP_LISTEN: 0.0.0.0
    SENSORLOOP_TOKEN_FILE: /state/secrets/token
    SENSORLOOP_TLS_CERT: /state/secrets/tls.crt
    SENSORLOOP_TLS_KEY: /state/secrets/tls.key
    SENSORLOOP_CA_FILE: /state/secrets/tls.crt

services:
  init:
    environment:
      SENSORLOOP_GATEWAY: https://127.0.0.1:${SENSORLOOP_HTTP_PORT:-8080}
      SENSORLOOP_HOSTS: ${SENSORLOOP_HOSTS:-}
  bus: *guarded
  recorder: *guarded
  osi: *guarded
  encoder: *guarded
  preprocess: *guarded
  replay: *guarded
  gateway: *guarded
  demo: *guarded
