apiVersion: 1
datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: $PROMETHEUS_URL
    isDefault: true
    jsonData:
      # The scrape interval, from which Grafana makes $__rate_interval.
      timeInterval: 5s
