# For a second kube-scheduler, beside the default one. It calls berthd for every pod with
# `schedulerName: berthd-kube`, and the default scheduler never does. See docs/extenders.md.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection:
  kubeconfig: /etc/kubernetes/scheduler.conf
leaderElection:
  resourceName: berthd-kube-scheduler  # its account needs get and update on this Lease
percentageOfNodesToScore: 100
profiles:
- schedulerName: berthd-kube
extenders:
- urlPrefix: https://127.0.0.1:8715/kube
  enableHTTPS: true
  tlsConfig:  # scripts/install makes these; mount their directory into kube-scheduler's pod
    caFile: /etc/berthd/kube-scheduler/berthd.crt
    certFile: /etc/berthd/kube-scheduler/tls.crt
    keyFile: /etc/berthd/kube-scheduler/tls.key
  filterVerb: filter
  prioritizeVerb: prioritize
  preemptVerb: preempt
  bindVerb: bind
  weight: 5
  nodeCacheCapable: true
  ignorable: false
  httpTimeout: 5s
