# syncbnd on every node. docs/install.md says how to push the image and create the key's Secret.
#
# Kubernetes gives a hostPath to root and applies no fsGroup to it. So that no container needs root,
# each node creates the socket's directory itself, with this line in /etc/tmpfiles.d/syncbn.conf:
#
#   d /run/syncbn 0755 7461 7461
apiVersion: v1
kind: Namespace
metadata:
  name: syncbn
  labels:
    # The stricter levels forbid hostNetwork and hostPath.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: syncbn-config
  namespace: syncbn
data:
  syncbnd.conf: |
    [cluster]
    listen = 0.0.0.0:7461
    key_file = /etc/syncbn/key/cluster.key

    [http]
    listen = 0.0.0.0:9461
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: syncbnd
  namespace: syncbn
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: syncbnd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: syncbnd
    spec:
      # A pod's address would change with each restart, and running groups know the old one.
      hostNetwork: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
        kubernetes.io/arch: amd64
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 7461
        runAsGroup: 7461
        # Lets the daemon read the Secret.
        fsGroup: 7461
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: syncbnd
          image: registry.example.org/syncbn:0.3.0
          args: [--config, /etc/syncbn/config/syncbnd.conf]
          env:
            - name: NODE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
            - name: SYNCBN_CLUSTER_ADVERTISE
              value: $(NODE_IP):7461
          ports:
            - {name: cluster, containerPort: 7461}
            - {name: http, containerPort: 9461}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          # No CPU limit: a throttled worker would hold up every rank of its group.
          resources:
            requests: {cpu: "1", memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: socket, mountPath: /run/syncbn}
            - {name: config, mountPath: /etc/syncbn/config, readOnly: true}
            - {name: key, mountPath: /etc/syncbn/key, readOnly: true}
      volumes:
        - name: socket
          hostPath: {path: /run/syncbn, type: Directory}
        - name: config
          configMap: {name: syncbn-config}
        - name: key
          secret: {secretName: syncbn-key, defaultMode: 256} # 0400
