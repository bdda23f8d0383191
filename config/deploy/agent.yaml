# Made from config/chart/templates/agent.yaml by `python -m scripts.render_chart`.
# Needs the ConfigMap berthd-ca.
# The account has no rights in the cluster: its token only names the node to berthd.
apiVersion: v1
kind: ServiceAccount
metadata: {name: berthd-agent, namespace: "kube-system"}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: berthd-agent, namespace: "kube-system"}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: berthd-agent}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: berthd-agent}
    spec:
      serviceAccountName: berthd-agent
      enableServiceLinks: false
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      containers:
      - name: agent
        image: berthd:0.1.0
        args:
        - agent
        - --node=$(NODE_NAME)
        - --server=https://berthd-replicas.kube-system.svc:8714
        - --token-file=/run/berthd/token
        - --ca-file=/run/berthd/ca.crt
        - --root=/host
        - --enforce
        env:
        - name: NODE_NAME
          valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
        resources:
          limits:
            memory: 256Mi
          requests:
            cpu: 20m
            memory: 64Mi
        securityContext:
          runAsUser: 0  # the kubelet's state files belong to root
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
          appArmorProfile: {type: Unconfined}  # the default profile forbids D-Bus
        volumeMounts:
        - {name: credentials, mountPath: /run/berthd, readOnly: true}
        - {name: proc, mountPath: /host/proc, readOnly: true}
        - {name: sys, mountPath: /host/sys, readOnly: true}
        - {name: cgroups, mountPath: /host/sys/fs/cgroup}
        - {name: dbus, mountPath: /host/run/dbus, readOnly: true}  # limits last only if systemd is told of them
        - {name: state, mountPath: /host/run/berthd-agent}  # what --undo needs
        - {name: batch-pods, mountPath: /host/var/lib/berthd-agent}
        - {name: pod-logs, mountPath: /host/var/log/pods, readOnly: true}
        - {name: kubelet, mountPath: /host/var/lib/kubelet, readOnly: true}
        # Pods' secrets and the kubelet's keys are none of its business.
        - {name: nothing, mountPath: /host/var/lib/kubelet/pods, readOnly: true}
        - {name: nothing, mountPath: /host/var/lib/kubelet/pki, readOnly: true}
        - {name: nothing, mountPath: /host/var/lib/kubelet/plugins, readOnly: true}
        - {name: nothing, mountPath: /host/var/lib/kubelet/plugins_registry, readOnly: true}
        # Where managed clusters keep the kubelet's settings. Their parent directories hold credentials.
        - {name: "eks", mountPath: "/host/etc/kubernetes/kubelet", readOnly: true}
        - {name: "gke", mountPath: "/host/home/kubernetes/kubelet-config.yaml", readOnly: true}
        - {name: "rke2", mountPath: "/host/var/lib/rancher/rke2/agent/etc/kubelet.conf.d", readOnly: true}
      volumes:
      - name: credentials
        projected:
          sources:
          - serviceAccountToken: {path: token, audience: berthd, expirationSeconds: 3600}
          - configMap: {name: berthd-ca}
      - {name: proc, hostPath: {path: /proc, type: Directory}}
      - {name: sys, hostPath: {path: /sys, type: Directory}}
      - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
      - {name: pod-logs, hostPath: {path: /var/log/pods, type: Directory}}
      - {name: kubelet, hostPath: {path: /var/lib/kubelet, type: Directory}}
      - {name: dbus, hostPath: {path: /run/dbus, type: DirectoryOrCreate}}
      - {name: state, hostPath: {path: /run/berthd-agent, type: DirectoryOrCreate}}
      - {name: batch-pods, hostPath: {path: /var/lib/berthd-agent, type: DirectoryOrCreate}}
      - {name: "eks", hostPath: {"path":"/etc/kubernetes/kubelet","type":"DirectoryOrCreate"}}
      - {name: "gke", hostPath: {"path":"/home/kubernetes/kubelet-config.yaml"}}
      - {name: "rke2", hostPath: {"path":"/var/lib/rancher/rke2/agent/etc/kubelet.conf.d","type":"DirectoryOrCreate"}}
      - {name: nothing, emptyDir: {}}
