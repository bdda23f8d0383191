{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.serviceMonitor }}
{{- if not $monitoring.existingTokenSecret }}
apiVersion: v1
kind: Secret
metadata: {name: berthd-metrics, namespace: {{ quote .Release.Namespace }}}
data:
  {{- $stored := lookup "v1" "Secret" .Release.Namespace "berthd-metrics" }}
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $stored }}
{{- end }}
---
# The scrape job takes the Service's name, `berthd`, which the alerts expect.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: berthd
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson $monitoring.labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: berthd}
  endpoints:
  - port: https
    scheme: https
    authorization:
      credentials: {name: {{ $monitoring.existingTokenSecret | default "berthd-metrics" | quote }}, key: token}
    tlsConfig:
      serverName: berthd.{{ .Release.Namespace }}.svc
      ca:
        configMap: {name: berthd-ca, key: ca.crt}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: berthd
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson $monitoring.labels }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: berthd-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels: {{ merge (dict) $monitoring.labels (dict "grafana_dashboard" "1") | toJson }}
data:
  berthd.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
