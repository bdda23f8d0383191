{{- if and (contains "-gke" .Capabilities.KubeVersion.Version) (ne .Release.Namespace "kube-system") }}
# Outside kube-system, GKE admits pods of these classes only under a quota that names them.
apiVersion: v1
kind: ResourceQuota
metadata: {name: berthd-critical-pods, namespace: {{ quote .Release.Namespace }}}
spec:
  hard: {pods: 100k}
  scopeSelector:
    matchExpressions:
    - {scopeName: PriorityClass, operator: In, values: [system-cluster-critical, system-node-critical]}
{{- end }}
