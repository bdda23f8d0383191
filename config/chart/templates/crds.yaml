{{- /*
Helm never upgrades what is in a chart's crds/, so these are templates. An uninstall keeps them, and so their objects.
One that kubectl or another release installed is left as it is.
*/}}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
{{- $definition := $.Files.Get $path | fromYaml }}
{{- $stored := lookup $definition.apiVersion $definition.kind "" $definition.metadata.name }}
{{- $annotations := dig "metadata" "annotations" dict $stored }}
{{- $owner := printf "%s/%s" (get $annotations "meta.helm.sh/release-namespace") (get $annotations "meta.helm.sh/release-name") }}
{{- if or (not $stored) (eq $owner (printf "%s/%s" $.Release.Namespace $.Release.Name)) }}
---
{{ merge $definition (dict "metadata" (dict "annotations" (dict "helm.sh/resource-policy" "keep"))) | toYaml }}
{{- end }}
{{- end }}
