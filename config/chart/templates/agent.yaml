{{- if .Values.agent.enabled }}
# The account has no rights in the cluster: its token only names the node to berthd.
apiVersion: v1
kind: ServiceAccount
metadata: {name: berthd-agent, namespace: {{ quote .Release.Namespace }}}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: berthd-agent, namespace: {{ quote .Release.Namespace }}}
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
      {{- include "berthd.podSettings" (list . "agent") | nindent 6 }}
      containers:
      - name: agent
        image: {{ include "berthd.image" . }}
        args:
        - agent
        - --node=$(NODE_NAME)
        - --server=https://berthd-replicas.{{ .Release.Namespace }}.svc:8714
        - --token-file=/run/berthd/token
        - --ca-file=/run/berthd/ca.crt
        - --root=/host
        - {{ ternary "--enforce" "--no-enforce" .Values.agent.enforce }}
        {{- range .Values.agent.extraArgs }}
        - {{ quote . }}
        {{- end }}
        env:
        - name: NODE_NAME
          valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
        resources:
          {{- toYaml .Values.agent.resources | nindent 10 }}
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
        {{- range $name, $hostPath := .Values.agent.kubeletSettings }}
        {{- if $hostPath }}
        - {name: {{ quote $name }}, mountPath: {{ print "/host" $hostPath.path | quote }}, readOnly: true}
        {{- end }}
        {{- end }}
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
      {{- range $name, $hostPath := .Values.agent.kubeletSettings }}
      {{- if $hostPath }}
      - {name: {{ quote $name }}, hostPath: {{ toJson $hostPath }}}
      {{- end }}
      {{- end }}
      - {name: nothing, emptyDir: {}}
{{- end }}
