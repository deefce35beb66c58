# `docker compose up`; docs/workstation.md has the variables and the overrides.
#
# All containers share the host's network and listen on loopback. That keeps them off the network,
# and lets programs on the host reach the socket that hands out the bus's shared memory.
name: sensorloop

x-container: &container
  network_mode: host
  user: ${SENSORLOOP_UID:-1000}:${SENSORLOOP_GID:-1000}
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  logging:
    driver: local
  depends_on: &after-init
    init: {condition: service_completed_successfully}

x-health: &health
  interval: 20s
  timeout: 10s
  start_period: 60s

# It has the same path as on the host, so a path means the same to a client as to a service.
x-data: &data
  type: bind
  source: &data-folder ${SENSORLOOP_DATA:-/var/lib/sensorloop}
  target: *data-folder
  bind: {create_host_path: true}

x-secrets: &secrets state:/state:ro

# An option, so that it wins over a `data` in the file, which would be a folder of the container.
x-data-option: &data-option --data=${SENSORLOOP_DATA:-/var/lib/sensorloop}
x-config-option: &config-option --config=/etc/sensorloop.yaml

x-service: &service
  <<: *container
  image: sensorloop:0.1.0
  pull_policy: never
  environment:
    SENSORLOOP_DATA: *data-folder
    SENSORLOOP_PORT: ${SENSORLOOP_PORT:-50051}
    SENSORLOOP_ADDRESS: 127.0.0.1:${SENSORLOOP_PORT:-50051}
    SENSORLOOP_HTTP_PORT: ${SENSORLOOP_HTTP_PORT:-8080}
    SENSORLOOP_REDIS: 127.0.0.1:${SENSORLOOP_REDIS_PORT:-16379}
    SENSORLOOP_REDIS_PASSWORD_FILE: /state/secrets/redis-password
    SENSORLOOP_KEY: ${SENSORLOOP_KEY:-}
  volumes:
    - *data
    - *secrets
    # In the short form, a bare name would be a volume, and a missing file would become a folder.
    - type: bind
      source: ${SENSORLOOP_CONFIG:-./deploy/sensorloop.yaml}
      target: /etc/sensorloop.yaml
      read_only: true
  stop_grace_period: 15s

x-gpu: &gpu
  resources:
    reservations:
      devices:
        # Without `video` the container gets no NVENC and no NVDEC.
        - {driver: nvidia, count: all, capabilities: [gpu, compute, utility, video]}

# Each service depends on the one downstream of it, so `down` stops them in the order in which
# they can drain.
services:
  init:
    image: sensorloop:0.1.0
    build: .
    pull_policy: never
    # The one container that is root: Docker makes missing folders as root.
    user: "0:0"
    network_mode: host
    restart: "no"
    cap_drop: [ALL]
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER]
    command:
      - init
      - *data-option
      - --state=/state
      - --uid=${SENSORLOOP_UID:-1000}
      - --gid=${SENSORLOOP_GID:-1000}
    environment:
      SENSORLOOP_GATEWAY: http://127.0.0.1:${SENSORLOOP_HTTP_PORT:-8080}
    volumes: [*data, state:/state]

  bus:
    <<: *service
    command: [serve, bus, *config-option, *data-option]
    healthcheck: {<<: *health, test: [CMD, sensorloop, status, bus]}
    depends_on:
      <<: *after-init
      redis: {condition: service_started}

  recorder:
    <<: *service
    command: [serve, recorder, *config-option, *data-option]
    healthcheck: {<<: *health, test: [CMD, sensorloop, status, recorder]}
    depends_on: [bus]
    # A seal may have gigabytes left to read.
    stop_grace_period: 10m
    # For the settings lock_memory and realtime_priority.
    ulimits: {memlock: -1, rtprio: 99}

  osi:
    <<: *service
    command: [serve, osi, *config-option, *data-option]
    healthcheck: {<<: *health, test: [CMD, sensorloop, status, osi]}
    depends_on: [recorder]

  encoder:
    <<: *service
    command: [serve, encoder, *config-option, *data-option]
    healthcheck: {<<: *health, test: [CMD, sensorloop, status, encoder]}
    depends_on: [osi]
    deploy: *gpu

  preprocess:
    <<: *service
    command: [serve, preprocess, *config-option, *data-option]
    healthcheck: {<<: *health, test: [CMD, sensorloop, status, preprocess]}
    depends_on: [encoder]
    deploy: *gpu

  replay:
    <<: *service
    command: [serve, replay, *config-option, *data-option]
    healthcheck: {<<: *health, test: [CMD, sensorloop, status, replay]}
    depends_on: [preprocess]

  gateway:
    <<: *service
    command: [serve, gateway, *config-option, *data-option]
    healthcheck:
      <<: *health
      test:
        - CMD
        - python
        - -c
        - import socket; socket.create_connection(("127.0.0.1", ${SENSORLOOP_HTTP_PORT:-8080}))

  demo:
    <<: *service
    profiles: [demo]
    command: [feed, --wait=120]
    healthcheck: {<<: *health, test: [CMD, sensorloop, echo, imu, --count=1]}
    depends_on: [replay]

  redis:
    <<: *container
    image: redis:7.2.11-alpine
    command:
      - redis-server
      - /state/secrets/redis.conf
      - --bind
      - 127.0.0.1
      - --port
      - ${SENSORLOOP_REDIS_PORT:-16379}
      - --dir
      - /state/redis
      - --appendonly
      - "yes"
    volumes: [state:/state]
    healthcheck:
      <<: *health
      test:
        - CMD-SHELL
        - >-
          REDISCLI_AUTH=$$(cat /state/secrets/redis-password)
          redis-cli -p ${SENSORLOOP_REDIS_PORT:-16379} ping | grep -q PONG

  prometheus:
    <<: *container
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/state/prometheus/data
      - --storage.tsdb.retention.size=5GB
      - --web.listen-address=127.0.0.1:${SENSORLOOP_PROMETHEUS_PORT:-9090}
    volumes: [state:/state, ./deploy/prometheus:/etc/prometheus:ro]
    healthcheck:
      <<: *health
      test:
        - CMD
        - promtool
        - query
        - instant
        - http://127.0.0.1:${SENSORLOOP_PROMETHEUS_PORT:-9090}
        - up

  grafana:
    <<: *container
    image: grafana/grafana:11.6.5
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SERVER_HTTP_PORT: ${SENSORLOOP_GRAFANA_PORT:-3000}
      GF_PATHS_DATA: /state/grafana
      GF_PATHS_PLUGINS: /state/grafana/plugins
      GF_SECURITY_ADMIN_PASSWORD__FILE: /state/secrets/grafana-password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/overview.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      PROMETHEUS_URL: http://127.0.0.1:${SENSORLOOP_PROMETHEUS_PORT:-9090}
    volumes:
      - state:/state
      # One by one, since Grafana logs errors without the image's other, empty folders.
      - ./deploy/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./deploy/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    healthcheck:
      <<: *health
      test:
        - CMD
        - wget
        - -qO/dev/null
        - http://127.0.0.1:${SENSORLOOP_GRAFANA_PORT:-3000}/api/health

volumes:
  state:
