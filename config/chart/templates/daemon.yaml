apiVersion: apps/v1
kind: Deployment
metadata: {name: berthd, namespace: {{ quote .Release.Namespace }}}
spec:
  replicas: {{ .Values.daemon.replicas }}
  selector:
    matchLabels: {app.kubernetes.io/name: berthd}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: berthd}
      {{- if not .Values.existingPolicy }}
      annotations:  # so that a changed policy rolls the replicas
        checksum/policy: {{ include "berthd.policyFiles" . | sha256sum | quote }}
      {{- end }}
    spec:
      schedulerName: default-scheduler  # berthd cannot place itself
      serviceAccountName: berthd
      terminationGracePeriodSeconds: 30
      {{- include "berthd.podSettings" (list . "daemon") | nindent 6 }}
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: DoNotSchedule
        nodeTaintsPolicy: Honor
        matchLabelKeys: [pod-template-hash]
        labelSelector:
          matchLabels: {app.kubernetes.io/name: berthd}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: berthd
        image: {{ include "berthd.image" . }}
        args: [serve, --config, /etc/berthd/berthd.toml, --log-format, json{{ if .Values.dryRun }}, --dry-run{{ end }}]
        ports:
        - {name: https, containerPort: 8714}
        startupProbe:
          httpGet: {path: /healthz, port: https, scheme: HTTPS}
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: {{ div .Values.daemon.startupSeconds 5 }}
        livenessProbe:
          httpGet: {path: /healthz, port: https, scheme: HTTPS}
          timeoutSeconds: 10
          failureThreshold: 6
        readinessProbe:
          httpGet: {path: /readyz, port: https, scheme: HTTPS}
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          {{- toYaml .Values.daemon.resources | nindent 10 }}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
        - {name: policy, mountPath: /etc/berthd, readOnly: true}
        - {name: tls, mountPath: /run/berthd/tls, readOnly: true}
        - {name: tmp, mountPath: /tmp}
        {{- if .Values.monitoring.serviceMonitor }}
        - {name: metrics, mountPath: /run/berthd/metrics, readOnly: true}
        {{- end }}
      volumes:
      - {name: policy, configMap: {name: {{ .Values.existingPolicy | default "berthd-policy" | quote }}}}
      - {name: tls, secret: {secretName: {{ .Values.tls.existingSecret | default "berthd-tls" | quote }}, defaultMode: 0440}}
      - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 16Mi}}
      {{- if .Values.monitoring.serviceMonitor }}
      - name: metrics
        secret: {secretName: {{ .Values.monitoring.existingTokenSecret | default "berthd-metrics" | quote }}, defaultMode: 0440}
      {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: berthd, namespace: {{ quote .Release.Namespace }}}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: berthd}
---
# Any ready replica: for the webhook.
apiVersion: v1
kind: Service
metadata:
  name: berthd
  namespace: {{ quote .Release.Namespace }}
  labels: {app.kubernetes.io/name: berthd}
spec:
  selector: {app.kubernetes.io/name: berthd}
  ports:
  - {name: https, port: 8714, targetPort: https}
---
# Every replica: agents report to each address, so that a standby has current reports when it takes over.
apiVersion: v1
kind: Service
metadata: {name: berthd-replicas, namespace: {{ quote .Release.Namespace }}}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: berthd}
  ports:
  - {name: https, port: 8714, targetPort: https}
---
# To learn which node an agent's token belongs to. A review stores nothing.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: berthd-review}
rules:
- {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: berthd-review}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berthd-review}
subjects: [{kind: ServiceAccount, name: berthd, namespace: {{ quote .Release.Namespace }}}]
---
# It has no rights in Kubernetes. berthd's policy lets its tokens read.
apiVersion: v1
kind: ServiceAccount
metadata: {name: berthd-reader, namespace: {{ quote .Release.Namespace }}}
automountServiceAccountToken: false
