# Through it the hosts find each other. It keeps nothing: when it comes back empty, each host writes
# its part again.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: redis
spec:
  replicas: 1
  # Two at once would part the hosts.
  strategy: {type: Recreate}
  selector:
    matchLabels: &labels {app.kubernetes.io/component: redis}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7.2.11-alpine
          # On standard input, the password is in no list of processes.
          command:
            - sh
            - -c
            - |
              exec redis-server - <<END
              port 6379
              save ""
              requirepass "`cat /secrets/redis-password`"
              END
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe: &ping
            exec:
              command:
                - sh
                - -c
                - REDISCLI_AUTH=`cat /secrets/redis-password` redis-cli ping | grep -q PONG
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
          livenessProbe: *ping
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
      volumes:
        - name: secrets
          secret:
            secretName: sensorloop
            defaultMode: 0440
            items:
              - {key: redis-password, path: redis-password}
---
apiVersion: v1
kind: Service
metadata:
  name: redis
spec:
  selector: {app.kubernetes.io/component: redis}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
