{{- define "berthd.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}

{{/* Writes the fields that a pod's spec takes from the values. It is given the root, and `daemon` or `agent`. */}}
{{- define "berthd.podSettings" -}}
{{- $settings := get (first .).Values (last .) -}}
enableServiceLinks: false
{{- with $settings.priorityClassName }}
priorityClassName: {{ . }}
{{- end }}
{{- with $settings.nodeSelector }}
nodeSelector:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $settings.tolerations }}
tolerations:
{{ toYaml . }}
{{- end }}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
{{- range . }}
- {name: {{ quote . }}}
{{- end }}
{{- end }}
{{- end -}}
