# Made from config/chart/templates/webhook.yaml by `python -m scripts.render_chart`.
# berthd's admission webhook; see docs/workloads.md. Before applying it, set `url` to a TLS listener of
# the berthd beside each API server, and `caBundle` to the PEM certificate of that listener's authority, in
# base64. Then opt in:
#   kubectl label namespace NAME berthd.io/admission=enabled
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: berthd}
webhooks:
- name: admission.berthd.io
  clientConfig:
    url: https://127.0.0.1:8714/v1/admission
    caBundle: ""
  namespaceSelector:
    matchLabels: {berthd.io/admission: enabled}
    matchExpressions:
    - {key: kubernetes.io/metadata.name, operator: NotIn, values: ["kube-system"]}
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
  timeoutSeconds: 2
  sideEffects: None
  admissionReviewVersions: [v1]
