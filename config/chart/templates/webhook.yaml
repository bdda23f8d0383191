{{- if .Values.webhook.enabled }}
{{- include "berthd.makeCertificate" . }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: berthd}
webhooks:
- name: admission.berthd.io
  clientConfig:
    {{- if .Values.webhook.url }}
    url: {{ .Values.webhook.url }}
    {{- else }}
    service: {name: berthd, namespace: {{ quote .Release.Namespace }}, port: 8714, path: /v1/admission}
    {{- end }}
    caBundle: {{ get .Values.tls.encoded "ca.crt" }}
  namespaceSelector:
    matchLabels: {berthd.io/admission: enabled}
    matchExpressions:
    - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ list "kube-system" .Release.Namespace | uniq | toJson }}}
  objectSelector:
    matchExpressions:
    - {key: berthd.io/admission, operator: NotIn, values: [disabled]}
  rules:
  - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
  # These are never changed. The call lets berthd warn the person who applies them.
  - {operations: [CREATE, UPDATE], apiGroups: [""], apiVersions: [v1], resources: [limitranges, resourcequotas]}
  - {operations: [CREATE, UPDATE], apiGroups: [batch], apiVersions: [v1], resources: [jobs, cronjobs]}
  - {operations: [CREATE, UPDATE], apiGroups: [apps], apiVersions: [v1], resources: [deployments, statefulsets]}
  failurePolicy: Ignore  # without berthd, pods are admitted as they are and go to kube-scheduler
  reinvocationPolicy: IfNeeded  # for the containers that later webhooks inject
  timeoutSeconds: {{ .Values.webhook.timeoutSeconds }}
  sideEffects: None
  admissionReviewVersions: [v1]
{{- end }}
