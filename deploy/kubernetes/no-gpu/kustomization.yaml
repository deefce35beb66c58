# kubectl apply -k deploy/kubernetes/no-gpu
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata: {name: host}
      spec:
        template:
          spec:
            tolerations: null
            containers:
              - name: sensorloop
                resources: {limits: null}
                env: [{name: NVIDIA_DRIVER_CAPABILITIES, $patch: delete}]
