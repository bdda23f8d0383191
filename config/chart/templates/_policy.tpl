{{/* Returns the whole policy as JSON: the user's keys, and what running in this release needs. */}}
{{- define "berthd.policy" -}}
{{- $policy := dict -}}
{{- if .Values.policyToml -}}
  {{- /* Through tpl, so that a Helm without fromToml can still load the chart. */ -}}
  {{- $policy = tpl "{{ fromToml .Values.policyToml | toJson }}" . | fromJson -}}
  {{- with $policy.Error }}{{ fail (print "policyToml is not valid TOML: " .) }}{{ end -}}
{{- end -}}
{{- $policy = mergeOverwrite $policy (deepCopy .Values.policy) -}}
{{- if dig "cluster" "kubeconfig" "" $policy -}}
  {{- fail "remove cluster.kubeconfig from the policy: berthd uses its pod's service account" -}}
{{- end -}}
{{- $namespace := .Release.Namespace -}}
{{- if ne (dig "election" "namespace" $namespace $policy) $namespace -}}
  {{- fail "remove election.namespace from the policy: the Lease is in the release's namespace" -}}
{{- end -}}
{{- if eq (dig "election" "enable" true $policy | toString) "false" -}}
  {{- fail "remove election.enable from the policy: two replicas run at once during an upgrade, and both would write" -}}
{{- end -}}
{{- range $key := list "queues.file" "queues.volcano_config" "batch.colocation_config" -}}
  {{- $name := dig (splitList "." $key | first) (splitList "." $key | last) "" $policy -}}
  {{- if and (kindIs "string" $name) $name (not (hasKey $.Values.files $name)) -}}
    {{- fail (printf "the policy's %s names %q, which is not under `files`" $key $name) -}}
  {{- end -}}
{{- end -}}

{{- $listener := dict "listen" ":8714" "cert_file" "/run/berthd/tls/tls.crt" "key_file" "/run/berthd/tls/tls.key" -}}
{{- $clients := list
  (dict "service_account" (print $namespace "/berthd-agent") "rights" (list "push"))
  (dict "service_account" (print $namespace "/berthd-reader") "rights" (list "read"))
-}}
{{- if .Values.monitoring.serviceMonitor -}}
  {{- $clients = append $clients (dict "token_file" "/run/berthd/metrics/token" "rights" (list "read")) -}}
{{- end -}}
{{- $server := mergeOverwrite (dict "listen" "127.0.0.1:8713" "rights" (list "read")) (default dict $policy.server) -}}
{{- $_ := set $server "listeners" (prepend (default list $server.listeners) $listener) -}}
{{- $_ := set $server "clients" (concat $clients (default list $server.clients)) -}}
{{- $election := dict "namespace" $namespace "name" (dig "election" "name" "" $policy | default "berthd") -}}
{{- mergeOverwrite $policy (dict "server" $server "cluster" (dict "in_cluster" true) "election" $election) | toJson -}}
{{- end -}}

{{/* Returns the files of the policy's ConfigMap as YAML. */}}
{{- define "berthd.policyFiles" -}}
{{- $text := "" -}}
{{- range $section, $keys := include "berthd.policy" . | fromJson -}}
  {{- $text = printf "%s[%s]\n" $text $section -}}
  {{- range $key, $value := $keys -}}
    {{- if not (kindIs "invalid" $value) -}}
      {{- $text = printf "%s%s = %s\n" $text $key (include "berthd.tomlValue" (list $value)) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- merge (dict "berthd.toml" $text) .Values.files | toYaml -}}
{{- end -}}

{{/* Writes the one item of a list as TOML. Helm's toToml would write 300 as 300.0, which is not an integer. */}}
{{- define "berthd.tomlValue" -}}
{{- $value := first . -}}
{{- $parts := list -}}
{{- if kindIs "map" $value -}}
  {{- range $key, $item := $value -}}
    {{- if not (kindIs "invalid" $item) -}}
      {{- $parts = append $parts (print (toJson $key) " = " (include "berthd.tomlValue" (list $item))) -}}
    {{- end -}}
  {{- end -}}
  {{- printf "{%s}" (join ", " $parts) -}}
{{- else if kindIs "slice" $value -}}
  {{- range $item := $value -}}
    {{- $parts = append $parts (include "berthd.tomlValue" (list $item)) -}}
  {{- end -}}
  {{- printf "[%s]" (join ", " $parts) -}}
{{- else -}}
  {{- toJson $value -}}
{{- end -}}
{{- end -}}
