# nsrecord on every Linux node. Build the image from packaging/Containerfile, push it, and put its name below.
apiVersion: v1
kind: Namespace
metadata:
  name: nsrecord
  labels:
    # hostPID, hostPath and the capabilities are beyond the baseline level.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nsrecord
  namespace: nsrecord
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nsrecord
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nsrecord
    spec:
      # Without it, the kernel reports every other task as pid 0.
      hostPID: true
      # The recording matters most when the node is short of memory, so the kubelet must not evict it then.
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: nsrecord
          image: localhost/nsrecord:0.1.0
          imagePullPolicy: IfNotPresent
          args: ["-a", "-F", "49", "--call-graph", "dwarf", "--waits", "--dir", "/var/lib/nsrecord", "--max-size", "1G",
                 "--max-age", "30d", "--host-root", "/host", "--hostname", "$(NODE_NAME)"]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          resources:
            # A limit on CPU would throttle the readers just when the node is busy.
            requests:
              cpu: 50m
              memory: 256Mi
            limits:
              memory: 1Gi
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            capabilities:
              drop: ["ALL"]
              # docs/operations.md says what each is for.
              add: ["SYS_ADMIN", "SYS_PTRACE", "DAC_READ_SEARCH", "SYSLOG", "SYS_CHROOT", "IPC_LOCK", "SYS_NICE"]
            # The default profiles forbid reading the /proc entries of processes outside the container.
            seccompProfile:
              type: Unconfined
            appArmorProfile:
              type: Unconfined
            seLinuxOptions:
              type: spc_t
          volumeMounts:
            - name: host
              mountPath: /host
              readOnly: true
              # Otherwise the mounts of pods that were there at the start could never go.
              mountPropagation: HostToContainer
            - name: store
              mountPath: /var/lib/nsrecord
      volumes:
        - name: host
          hostPath:
            path: /
            type: Directory
        - name: store
          hostPath:
            path: /var/lib/nsrecord
            type: DirectoryOrCreate
