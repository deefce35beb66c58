# A pod is a host: one bus, and its services. They are one container, because Kubernetes gives a GPU
# to one container only and ends a pod's containers all at once. `up` drains them in order, and
# starts one again that dies.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: host
spec:
  serviceName: hosts
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels: &labels {app.kubernetes.io/component: host}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      # A Service called sensorloop would set SENSORLOOP_PORT.
      enableServiceLinks: false
      # A seal may have gigabytes left to read.
      terminationGracePeriodSeconds: 690
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        # Or each start would go through all recordings.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: sensorloop
          image: sensorloop:0.1.0
          args: [up, --config=/etc/sensorloop/sensorloop.yaml, --data=/data]
          env:
            # Jobs and recordings are listed under this name, which a StatefulSet keeps.
            - name: SENSORLOOP_HOST_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: SENSORLOOP_ADVERTISE
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: SENSORLOOP_LISTEN, value: 0.0.0.0}
            - {name: SENSORLOOP_PORT, value: "50051"}
            - {name: SENSORLOOP_HTTP_PORT, value: "8080"}
            - {name: SENSORLOOP_TOKEN_FILE, value: /secrets/token}
            - {name: SENSORLOOP_TLS_CERT, value: /secrets/tls.crt}
            - {name: SENSORLOOP_TLS_KEY, value: /secrets/tls.key}
            - {name: SENSORLOOP_REDIS, value: "redis:6379"}
            - {name: SENSORLOOP_REDIS_PASSWORD_FILE, value: /secrets/redis-password}
            - name: SENSORLOOP_KEY
              valueFrom: {secretKeyRef: {name: sensorloop, key: recording-key, optional: true}}
            # For the probes, and for `kubectl exec`.
            - {name: SENSORLOOP_CA_FILE, value: /secrets/tls.crt}
            - {name: SENSORLOOP_DATA, value: /data}
            # Without `video` the container gets no NVENC and no NVDEC.
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility,video"}
          # The other services take free ports.
          ports:
            - {name: bus, containerPort: 50051}
            - {name: gateway, containerPort: 8080}
          # Commands, since Kubernetes's own gRPC probe knows no TLS.
          startupProbe:
            exec: {command: [sensorloop, status]}
            periodSeconds: 5
            timeoutSeconds: 20
            failureThreshold: 60
          readinessProbe:
            exec: {command: [sensorloop, status]}
            periodSeconds: 20
            timeoutSeconds: 20
          # Only a bus that hangs is worth ending every recording for.
          livenessProbe:
            exec: {command: [sensorloop, status, bus]}
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 4
          # A limit on the CPU would throttle a replay's timing.
          resources:
            requests: {cpu: "2", memory: 6Gi}
            limits: {nvidia.com/gpu: 1}
          # The root stays writable: Numba reads the image's kernels only where it can write.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: settings, mountPath: /etc/sensorloop, readOnly: true}
            - {name: secrets, mountPath: /secrets, readOnly: true}
      volumes:
        - name: settings
          configMap: {name: settings}
        - name: secrets
          secret:
            secretName: sensorloop
            defaultMode: 0440
            items:
              - {key: token, path: token}
              - {key: redis-password, path: redis-password}
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 500Gi}
---
# Headless: a client needs one host's own address, at which all its services' ports are.
apiVersion: v1
kind: Service
metadata:
  name: hosts
spec:
  clusterIP: None
  # A host keeps its name while one of its services restarts, and while it drains.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/component: host}
  ports:
    - {name: bus, port: 50051, targetPort: bus}
    - {name: gateway, port: 8080, targetPort: gateway}
