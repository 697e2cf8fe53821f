{{- if .Values.ingress.host }}
{{- $hosts := list (lower .Values.ingress.host) (print "*." (include "sandboxd.portDomain" .)) -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "sandboxd.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.ingress.annotations }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls:
    - {secretName: {{ quote . }}, hosts: {{ toJson $hosts }}}
  {{- end }}
  rules:
    {{- range $hosts }}
    - host: {{ quote . }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend: {service: {name: {{ quote $.Release.Name }}, port: {name: api}}}
    {{- end }}
{{- end }}
