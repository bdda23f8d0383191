{{- include "berthd.makeCertificate" . }}
{{- if not .Values.tls.existingSecret }}
apiVersion: v1
kind: Secret
metadata: {name: berthd-tls, namespace: {{ quote .Release.Namespace }}}
type: kubernetes.io/tls
data:
  {{- toYaml .Values.tls.encoded | nindent 2 }}
{{- end }}
---
# Agents get the authority from here, so that no node but a replica's may read the Secret.
apiVersion: v1
kind: ConfigMap
metadata: {name: berthd-ca, namespace: {{ quote .Release.Namespace }}}
data:
  ca.crt: {{ get .Values.tls.encoded "ca.crt" | b64dec | toJson }}
