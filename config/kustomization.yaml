# berthd on a managed cluster: two replicas, and the agent on every node. docs/install.md has the steps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- crds/movements.yaml
- crds/nodetopologies.yaml
- crds/queuehistories.yaml
- rbac.yaml
- deploy/daemon.yaml
- deploy/agent.yaml
configMapGenerator:  # its name ends in a hash, so a changed policy rolls the replicas
- name: berthd-policy  # not the Lease's name, or kustomize would put the hash into the Role for the Lease too
  namespace: kube-system
  files: [deploy/berthd.toml]
images:
- {name: berthd, newName: registry.example/berthd, newTag: 0.1.0}  # where you pushed deploy/Containerfile's image
components:
- deploy/dry-run  # berthd decides everything and writes nothing; delete this line to let it act
# - deploy/report-only  # the agent limits nothing; see docs/agent.md
