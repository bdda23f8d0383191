# berthd decides and explains everything, and writes nothing. Its account is not given the right to.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
- target: {kind: Deployment, name: berthd}
  patch: |
    - {op: add, path: /spec/template/spec/containers/0/args/-, value: --dry-run}
- target: {kind: ClusterRoleBinding, name: berthd-write}
  patch: |
    - {op: replace, path: /subjects, value: []}
