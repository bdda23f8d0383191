{{/*
Puts the authority and berthd's certificate and key, in base64, into `.Values.tls.encoded`. Each call of genCA gives a
new one, so the first template to ask stores them for the others.
*/}}
{{- define "berthd.makeCertificate" -}}
{{- $tls := .Values.tls -}}
{{- if not $tls.encoded -}}
  {{- $stored := dig "data" dict (lookup "v1" "Secret" .Release.Namespace "berthd-tls") -}}
  {{- if $tls.existingSecret -}}
    {{- $authority := required "tls.existingSecret needs tls.ca, which the agents and the API server will trust" $tls.ca -}}
    {{- $_ := set $tls "encoded" (dict "ca.crt" (b64enc $authority)) -}}
  {{- else if $tls.ca -}}
    {{- fail "tls.ca needs tls.existingSecret, with the certificate that this authority signed" -}}
  {{- else if hasKey $stored "ca.crt" -}}
    {{- $_ := set $tls "encoded" $stored -}}
  {{- else -}}
    {{- $names := list (printf "berthd.%s.svc" .Release.Namespace) (printf "berthd-replicas.%s.svc" .Release.Namespace) -}}
    {{- $authority := genCA "berthd-ca" 3650 -}}
    {{- $signed := genSignedCert "berthd" nil $names 3650 $authority -}}
    {{- $_ := set $tls "encoded" (dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $signed.Cert) "tls.key" (b64enc $signed.Key)) -}}
  {{- end -}}
{{- end -}}
{{- end -}}
