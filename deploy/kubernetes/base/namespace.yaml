apiVersion: v1
kind: Namespace
metadata:
  name: sensorloop
  labels: {pod-security.kubernetes.io/enforce: restricted}
