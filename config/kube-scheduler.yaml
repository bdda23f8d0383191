# For the kube-scheduler that you already run. It calls berthd only for pods that ask for the resource
# berthd.io/extender, so all other pods are scheduled as before, also while berthd is down. See docs/extenders.md.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection:
  kubeconfig: /etc/kubernetes/scheduler.conf
# With a sample of the nodes, a pod whose sample berthd refuses is left pending though other nodes fit.
percentageOfNodesToScore: 100
profiles:
- schedulerName: default-scheduler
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
  # With true, kube-scheduler binds a pod itself after berthd has refused the bind.
  ignorable: false
  httpTimeout: 5s
  managedResources:
  - {name: berthd.io/extender, ignoredByScheduler: true}
