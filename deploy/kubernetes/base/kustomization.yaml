# kubectl apply -k deploy/kubernetes/base; docs/kubernetes.md says how to make the secret first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sensorloop
resources: [namespace.yaml, hosts.yaml, redis.yaml, network.yaml]
labels:
  - pairs: {app.kubernetes.io/name: sensorloop}
    includeTemplates: true
# Its name has a hash of its content, so a change restarts the hosts.
configMapGenerator:
  - name: settings
    files: [sensorloop.yaml]
