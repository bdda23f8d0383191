# The agent limits batch pods' cgroups. Read docs/agent.md first.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
- target: {kind: DaemonSet, name: berthd-agent}
  patch: |
    - {op: add, path: /spec/template/spec/containers/0/args/-, value: --enforce}
- patch: |
    apiVersion: apps/v1
    kind: DaemonSet
    metadata: {name: berthd-agent, namespace: kube-system}
    spec:
      template:
        spec:
          containers:
          - name: agent
            volumeMounts:
            - {name: cgroups, mountPath: /host/sys/fs/cgroup, readOnly: false}
            - {name: state, mountPath: /host/run/berthd-agent}
          volumes:
          - {name: state, hostPath: {path: /run/berthd-agent, type: DirectoryOrCreate}}
