# Runs one server with a persistent volume. It requires a store in /data/store, and these two secrets:
#   kubectl create secret generic nodekin-keys --from-file=keys=keys.txt
#   kubectl create secret tls nodekin-tls --cert=server.pem --key=server-key.pem
# For a GPU, use the GPU image and add `nvidia.com/gpu: 1` to resources.limits.
apiVersion: v1
kind: Service
metadata:
  name: nodekin
spec:
  selector: {app: nodekin}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc}
    - {name: https, port: 8080, targetPort: https, appProtocol: https}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: nodekin
spec:
  serviceName: nodekin
  replicas: 1
  selector:
    matchLabels: {app: nodekin}
  template:
    metadata:
      labels: {app: nodekin}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      enableServiceLinks: false # otherwise Kubernetes sets NODEKIN_PORT to the URL of the Service
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30 # must exceed NODEKIN_DRAIN (5 s) plus NODEKIN_GRACE (10 s)
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: nodekin
          image: nodekin:0.1.0
          env:
            - {name: NODEKIN_KEYS_FILE, value: /secrets/keys/keys}
            - {name: NODEKIN_TLS_CERT, value: /secrets/tls/tls.crt}
            - {name: NODEKIN_TLS_KEY, value: /secrets/tls/tls.key}
            - {name: NODEKIN_MODELS, value: /data/models}
            - {name: NODEKIN_HTTP_PORT, value: "8080"}
            - {name: NODEKIN_DRAIN, value: "5"}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: https, containerPort: 8080}
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            requests: {cpu: "2", memory: 8Gi} # for 1 million nodes, including the peak during a checkpoint
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: scratch, mountPath: /tmp}
            - {name: keys, mountPath: /secrets/keys, readOnly: true}
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
      volumes:
        - {name: scratch, emptyDir: {}}
        - {name: keys, secret: {secretName: nodekin-keys, defaultMode: 0440}}
        - {name: tls, secret: {secretName: nodekin-tls, defaultMode: 0440}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
