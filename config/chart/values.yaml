# berthd's chart. docs/install.md has the steps. A key that is not known is an error.

# berthd decides and explains everything, and has no right to write. Set this to false to let it act.
dryRun: true

image:
  repository: registry.example/berthd  # where you pushed the image of config/deploy/Containerfile
  tag: ""  # empty: the chart's appVersion
  pullSecrets: []  # names of Secrets in the release's namespace

# The policy, with the sections and keys of docs/policy.md. The chart adds its own listener, clients, cluster and Lease.
#   policy:
#     batch: {enable: true}
#     queues: {file: queues.yaml}
policy: {}
# A policy in TOML, as in `--set-file policyToml=berthd.toml`. Keys under `policy` win over it.
policyToml: ""
# Files that the policy names, as in `--set-file 'files.queues\.yaml=queues.yaml'`. They are stored in a ConfigMap.
files: {}
# A ConfigMap of your own with the whole berthd.toml, instead of the three keys above. Restart berthd when you change it.
existingPolicy: ""

daemon:
  replicas: 2
  resources:
    requests: {cpu: 500m, memory: 512Mi}  # no CPU limit: throttling would delay the Lease
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: []
  priorityClassName: system-cluster-critical
  startupSeconds: 120  # how long a replica may take to answer its first probe

agent:
  enabled: true
  enforce: true  # limit batch pods; with false, berthd places none on these nodes
  extraArgs: []
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 256Mi}
  nodeSelector: {kubernetes.io/os: linux}
  tolerations:
  - {operator: Exists}
  priorityClassName: system-node-critical
  # Where managed clusters keep the kubelet's settings; their parent directories hold credentials. Set one to null to
  # leave it out, or add your own.
  kubeletSettings:
    eks: {path: /etc/kubernetes/kubelet, type: DirectoryOrCreate}
    gke: {path: /home/kubernetes/kubelet-config.yaml}  # no type, so that other nodes may lack it
    rke2: {path: /var/lib/rancher/rke2/agent/etc/kubelet.conf.d, type: DirectoryOrCreate}

# It is called only for namespaces with the label berthd.io/admission=enabled.
webhook:
  enabled: true
  timeoutSeconds: 2
  url: ""  # where the API server reaches berthd, if not through its Service

# By default the chart makes a certificate that lasts ten years, and keeps it across upgrades.
tls:
  existingSecret: ""  # a TLS Secret of your own, for berthd.NAMESPACE.svc and berthd-replicas.NAMESPACE.svc
  ca: ""  # the PEM certificate of the authority that signed it

monitoring:
  serviceMonitor: false  # for the Prometheus Operator
  alerts: false  # a PrometheusRule
  dashboard: false  # a ConfigMap with the label grafana_dashboard, for Grafana's sidecar
  labels: {}  # for those three, such as `release: kube-prometheus-stack`
  existingTokenSecret: ""  # a Secret of your own, whose key `token` Prometheus sends
