# For `promtool test rules`. In each test one series is amiss, and another is not.
rule_files: [../../deploy/prometheus/alerts.yaml]
evaluation_interval: 15s
tests:
  - interval: 15s
    input_series:
      - {series: 'up{job="sensorloop"}', values: 1x4 0x8}
      - {series: 'sensorloop_up{service="osi"}', values: 1x4 0x8}
      - {series: 'sensorloop_up{service="bus"}', values: 1x8 0 1x3}
      - {series: 'sensorloop_redis_up{redis="r:1", service="bus"}', values: 1x4 0x8}
      - {series: 'sensorloop_redis_up{redis="r:1", service="osi"}', values: 1x13}
    alert_rule_test:
      - {eval_time: 90s, alertname: GatewayDown}
      - eval_time: 2m15s
        alertname: GatewayDown
        exp_alerts:
          - exp_labels: {severity: critical, job: sensorloop}
            exp_annotations: {summary: "The gateway does not answer, so nothing is measured."}
      - eval_time: 2m15s
        alertname: ServiceDown
        exp_alerts:
          - exp_labels: {severity: critical, service: osi}
            exp_annotations: {summary: The osi service does not answer.}
      - {eval_time: 2m, alertname: RedisDown}
      - eval_time: 3m
        alertname: RedisDown
        exp_alerts:
          - exp_labels: {severity: warning, redis: "r:1"}
            exp_annotations:
              summary: Redis at r:1 cannot be used. Data flows; the catalog falls behind.

  - interval: 15s
    input_series:
      - {series: 'process_start_time_seconds{job="sensorloop", service="osi"}', values: 1 2 3 4x4}
      - {series: 'process_start_time_seconds{job="sensorloop", service="bus"}', values: 1 2x6}
      - {series: 'sensorloop_bus_dropped_total{channel="lidar"}', values: 0x4 7x12}
      - {series: 'sensorloop_bus_dropped_total{channel="imu"}', values: 5x16}
      - {series: 'sensorloop_clock_drifting{channel="gnss"}', values: 1x8}
      - {series: 'sensorloop_clock_drifting{channel="imu"}', values: 0x8}
      - {series: 'sensorloop_encoder_sessions{backend="software", reason="session_limit"}', values: 1x8}
      - {series: 'sensorloop_encoder_sessions{backend="software", reason="cpu_codec"}', values: 2x8}
    alert_rule_test:
      - eval_time: 90s
        alertname: ServiceKeepsRestarting
        exp_alerts:
          - exp_labels: {severity: warning, job: sensorloop, service: osi}
            exp_annotations: {summary: The osi service has started 3 times in ten minutes.}
      - eval_time: 90s
        alertname: SamplesDropped
        exp_alerts:
          - exp_labels: {severity: warning, channel: lidar}
            exp_annotations: {summary: "A subscriber is too slow for lidar, and loses samples."}
      - {eval_time: 3m, alertname: SamplesDropped}
      - eval_time: 90s
        alertname: ClockDrifts
        exp_alerts:
          - exp_labels: {severity: warning, channel: gnss}
            exp_annotations: {summary: The clock of gnss drifts against the host's.}
      - eval_time: 90s
        alertname: EncoderLeftNvenc
        exp_alerts:
          - exp_labels: {severity: warning, backend: software, reason: session_limit}
            exp_annotations:
              summary: Video is encoded in software on a host with NVENC (session_limit).

  - interval: 15s
    input_series:
      - {series: 'sensorloop_job_missed_total{service="recorder", name="r", channel="a"}', values: 0x8 3x16}
      - {series: 'sensorloop_job_missed_total{service="recorder", name="r", channel="b"}', values: _x9 3x16}
      - {series: 'sensorloop_job_missed_total{service="recorder", name="r", channel="c"}', values: 0x25}
      - {series: 'sensorloop_job_missed_total{service="replay", name="p", channel="a"}', values: 0+1x25}
    alert_rule_test:
      - eval_time: 2m30s
        alertname: RecordingHasGaps
        exp_alerts:
          - exp_labels: {severity: critical, service: recorder, name: r, channel: a}
            exp_annotations: {summary: The recording r lacks samples of a.}
          - exp_labels: {severity: critical, service: recorder, name: r, channel: b}
            exp_annotations: {summary: The recording r lacks samples of b.}
      - {eval_time: 5m, alertname: RecordingHasGaps}

  - interval: 15s
    input_series:
      # 1 GB/s into 1 TB; a disk that is full and stands still; one that is being emptied.
      - {series: 'sensorloop_recorder_free_bytes{instance="a"}', values: 1000000000000-15000000000x40}
      - {series: 'sensorloop_recorder_free_bytes{instance="b"}', values: 900000000x40}
      - {series: 'sensorloop_recorder_free_bytes{instance="c"}', values: 2000000000+15000000000x40}
      - {series: 'sensorloop_recorder_floor_bytes{instance="a"}', values: 1000000000x40}
      - {series: 'sensorloop_recorder_floor_bytes{instance="b"}', values: 1000000000x40}
      - {series: 'sensorloop_recorder_floor_bytes{instance="c"}', values: 1000000000x40}
    alert_rule_test:
      - eval_time: 5m
        alertname: DiskFillsUp
        exp_alerts:
          - exp_labels: {severity: critical, instance: b}
            exp_annotations: &full {summary: "The data disk is full, or will be within ten minutes."}
      - eval_time: 8m
        alertname: DiskFillsUp
        exp_alerts:
          - {exp_labels: {severity: critical, instance: a}, exp_annotations: *full}
          - {exp_labels: {severity: critical, instance: b}, exp_annotations: *full}

  - interval: 15s
    input_series:
      - {series: 'sensorloop_job_latency_seconds_bucket{service="encoder", name="slow", le="0.09"}', values: 0+80x20}
      - {series: 'sensorloop_job_latency_seconds_bucket{service="encoder", name="slow", le="0.5"}', values: 0+100x20}
      - {series: 'sensorloop_job_latency_seconds_bucket{service="encoder", name="slow", le="+Inf"}', values: 0+100x20}
      - {series: 'sensorloop_job_latency_seconds_bucket{service="encoder", name="fast", le="0.09"}', values: 0+98x20}
      - {series: 'sensorloop_job_latency_seconds_bucket{service="encoder", name="fast", le="+Inf"}', values: 0+100x20}
      - {series: 'sensorloop_replay_lateness_seconds{name="late", channel="a", quantile="0.99"}', values: 0.02x20}
      - {series: 'sensorloop_replay_lateness_seconds{name="good", channel="a", quantile="0.99"}', values: 0.001x20}
      - {series: 'sensorloop_replay_lateness_seconds{name="good", channel="a", quantile="1"}', values: 0.02x20}
    alert_rule_test:
      - eval_time: 4m
        alertname: JobIsSlow
        exp_alerts:
          - exp_labels: {severity: warning, service: encoder, name: slow}
            exp_annotations: {summary: The encoder job slow has a p95 of over 100 ms.}
      - eval_time: 4m
        alertname: ReplayIsLate
        exp_alerts:
          - exp_labels: {severity: warning, name: late}
            exp_annotations: {summary: The replay late has a p99 lateness of over 10 ms.}
