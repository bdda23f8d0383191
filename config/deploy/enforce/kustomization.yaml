# The agent limits batch pods, as it does by default. Listed after report-only, this overrides it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
- target: {kind: DaemonSet, name: berthd-agent}
  patch: |
    - {op: add, path: /spec/template/spec/containers/0/args/-, value: --enforce}
