global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yaml]

scrape_configs:
  # The gateway has the metrics of all services. `sensorloop init` writes down where it is.
  - job_name: sensorloop
    file_sd_configs:
      - files: [/state/prometheus/targets.json]
    authorization:
      credentials_file: /state/secrets/token
    tls_config:
      ca_file: /state/secrets/tls.crt
