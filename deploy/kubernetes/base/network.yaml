# It names no ports, since all services but the bus and the gateway take free ones.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: hosts
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: host}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: host}
        - namespaceSelector: {}
          podSelector:
            matchLabels: {sensorloop/client: "true"}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: redis
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: redis}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: host}
      ports:
        - {port: redis}
