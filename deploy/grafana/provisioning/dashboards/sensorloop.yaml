apiVersion: 1
providers:
  - name: sensorloop
    type: file
    options:
      path: /etc/grafana/dashboards
