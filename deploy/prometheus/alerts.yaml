groups:
  - name: sensorloop
    rules:
      - alert: GatewayDown
        expr: up{job="sensorloop"} == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: The gateway does not answer, so nothing is measured.

      - alert: ServiceDown
        expr: sensorloop_up == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: The {{ $labels.service }} service does not answer.

      - alert: ServiceKeepsRestarting
        expr: changes(process_start_time_seconds{job="sensorloop"}[10m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.service }} service has started {{ $value }} times in ten minutes.

      - alert: SamplesDropped
        expr: increase(sensorloop_bus_dropped_total[1m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A subscriber is too slow for {{ $labels.channel }}, and loses samples.

      - alert: RecordingHasGaps
        # A count that is above 0 from its first scrape on, as after a restart, shows no increase.
        expr: |
          increase(sensorloop_job_missed_total{service="recorder"}[1m]) > 0
          or (sensorloop_job_missed_total{service="recorder"} > 0
              unless sensorloop_job_missed_total{service="recorder"} offset 1m)
        labels: {severity: critical}
        annotations:
          summary: The recording {{ $labels.name }} lacks samples of {{ $labels.channel }}.

      - alert: DiskFillsUp
        expr: |
          (sensorloop_recorder_free_bytes - sensorloop_recorder_floor_bytes)
          / clamp_min(-deriv(sensorloop_recorder_free_bytes[2m]), 1) < 600
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: The data disk is full, or will be within ten minutes.

      - alert: JobIsSlow
        expr: |
          histogram_quantile(0.95, sum by (service, name, le) (
            rate(sensorloop_job_latency_seconds_bucket{service=~"encoder|preprocess"}[1m]))) > 0.1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.service }} job {{ $labels.name }} has a p95 of over 100 ms.

      - alert: EncoderLeftNvenc
        expr: sensorloop_encoder_sessions{backend="software", reason=~"session_.*"} > 0
        labels: {severity: warning}
        annotations:
          summary: Video is encoded in software on a host with NVENC ({{ $labels.reason }}).

      - alert: ReplayIsLate
        expr: max by (name) (sensorloop_replay_lateness_seconds{quantile="0.99"}) > 0.01
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The replay {{ $labels.name }} has a p99 lateness of over 10 ms.

      - alert: ClockDrifts
        expr: sensorloop_clock_drifting == 1
        labels: {severity: warning}
        annotations:
          summary: The clock of {{ $labels.channel }} drifts against the host's.

      - alert: RedisDown
        expr: min by (redis) (sensorloop_redis_up) == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Redis at {{ $labels.redis }} cannot be used. Data flows; the catalog falls behind.
