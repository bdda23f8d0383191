# The way out: kube-scheduler with a second profile, which picks up the pods that name berthd. See docs/workloads.md.
# Stop berthd first, or both will place the same pods. If kube-scheduler already has a --config, add the profile there.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection:
  kubeconfig: /etc/kubernetes/scheduler.conf  # where kubeadm puts it
profiles:
- schedulerName: default-scheduler
- schedulerName: berthd  # one such profile for each of `[scheduler] names`
