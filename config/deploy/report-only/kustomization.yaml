# The agent only reports, so berthd places no batch pod on its nodes. It keeps the mounts that `--undo` needs.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
- target: {kind: DaemonSet, name: berthd-agent}
  patch: |
    - {op: add, path: /spec/template/spec/containers/0/args/-, value: --no-enforce}
