apiVersion: v1
kind: ServiceAccount
metadata: {name: berthd, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: berthd-read}
rules:
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch]  # get: to learn what became of a bind whose reply was lost
- apiGroups: [""]
  resources: [nodes, namespaces, services, replicationcontrollers, persistentvolumes, persistentvolumeclaims, limitranges, resourcequotas]
  verbs: [list, watch]
- {apiGroups: [events.k8s.io], resources: [events], verbs: [list]}  # to say why a pod that is gone was evicted
- {apiGroups: [apps], resources: [replicasets, statefulsets], verbs: [list, watch]}
- {apiGroups: [batch], resources: [jobs], verbs: [list, watch]}  # their deadlines, for backfill
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
- {apiGroups: [scheduling.k8s.io], resources: [priorityclasses, podgroups, workloads], verbs: [list, watch]}
- {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes, csidrivers, csistoragecapacities, volumeattachments], verbs: [list, watch]}
- {apiGroups: [berthd.io], resources: [nodetopologies, movements, queuehistories], verbs: [list, watch]}
- {apiGroups: [scheduling.volcano.sh], resources: [queues], verbs: [list, watch]}
- {apiGroups: [scheduling.sigs.k8s.io, scheduling.x-k8s.io], resources: [elasticquotas], verbs: [list, watch]}
- {apiGroups: [nodeinfo.volcano.sh], resources: [numatopologies], verbs: [list, watch]}
- {apiGroups: [topology.node.k8s.io], resources: [noderesourcetopologies], verbs: [list, watch]}
- {apiGroups: [node.katalyst.kubewharf.io], resources: [customnoderesources], verbs: [list, watch]}
- {apiGroups: [node.godel.kubewharf.io], resources: [nmnodes], verbs: [list, watch]}
- apiGroups: [resource.k8s.io]
  resources: [deviceclasses, resourceslices, devicetaintrules, resourceclaims, resourceclaimtemplates]
  verbs: [list, watch]
- {apiGroups: [config.koordinator.sh], resources: [clustercolocationprofiles], verbs: [list, watch]}
- {apiGroups: [slo.koordinator.sh], resources: [nodemetrics], verbs: [list, watch]}
- {apiGroups: [scheduling.koordinator.sh], resources: [reservations], verbs: [list, watch]}
- {apiGroups: [scheduling.volcano.sh, scheduling.godel.kubewharf.io, scheduling.x-k8s.io, scheduling.sigs.k8s.io], resources: [podgroups], verbs: [list, watch]}
- {apiGroups: [topology.volcano.sh], resources: [hypernodes], verbs: [list, watch]}
- {apiGroups: [kueue.x-k8s.io], resources: [topologies], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: berthd-write}
rules:
- {apiGroups: [""], resources: [pods/binding, pods/eviction], verbs: [create]}
- {apiGroups: [""], resources: [pods/status, nodes/status], verbs: [patch]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, create, patch]}  # create: extended resources
- {apiGroups: [resource.k8s.io], resources: [resourceclaims/status, resourceclaims/binding], verbs: [patch, update]}
- {apiGroups: [""], resources: [persistentvolumes, persistentvolumeclaims], verbs: [patch]}
- {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
- {apiGroups: [topology.node.k8s.io], resources: [noderesourcetopologies], verbs: [patch]}
- {apiGroups: [berthd.io], resources: [movements], verbs: [create, patch, delete]}
- {apiGroups: [berthd.io], resources: [queuehistories], verbs: [create, update]}
- {apiGroups: [scheduling.volcano.sh], resources: [queues/status], verbs: [patch]}
- {apiGroups: [scheduling.koordinator.sh], resources: [reservations/status], verbs: [patch]}
- {apiGroups: [scheduling.x-k8s.io], resources: [elasticquotas/status], verbs: [patch]}
- {apiGroups: [scheduling.sigs.k8s.io], resources: [elasticquotas], verbs: [patch]}  # Koordinator's has no status subresource
- {apiGroups: [scheduling.volcano.sh, scheduling.godel.kubewharf.io, scheduling.x-k8s.io, scheduling.sigs.k8s.io], resources: [podgroups, podgroups/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: berthd-lease, namespace: {{ quote .Release.Namespace }}}
rules:
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ (include "berthd.policy" . | fromJson).election.name | quote }}], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: berthd-read}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berthd-read}
subjects: [{kind: ServiceAccount, name: berthd, namespace: {{ quote .Release.Namespace }}}]
{{- if not .Values.dryRun }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: berthd-write}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berthd-write}
subjects: [{kind: ServiceAccount, name: berthd, namespace: {{ quote .Release.Namespace }}}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: berthd-lease, namespace: {{ quote .Release.Namespace }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: berthd-lease}
subjects: [{kind: ServiceAccount, name: berthd, namespace: {{ quote .Release.Namespace }}}]
{{- end }}
