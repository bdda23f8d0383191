{{- if not .Values.existingPolicy }}
apiVersion: v1
kind: ConfigMap
metadata: {name: berthd-policy, namespace: {{ quote .Release.Namespace }}}
data:
  {{- include "berthd.policyFiles" . | nindent 2 }}
{{- else if or (omit .Values.policy "election") .Values.policyToml .Values.files }}
{{- fail "existingPolicy holds the whole policy, so policy, policyToml and files would be ignored" }}
{{- end }}
