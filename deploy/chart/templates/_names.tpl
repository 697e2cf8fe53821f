{{- define "sandboxd.selector" -}}
app.kubernetes.io/name: sandboxd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "sandboxd.metadata" -}}
name: {{ .Release.Name | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "sandboxd.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "sandboxd.image" -}}
image: {{ printf "%s:%s" (required "set image.repository" .Values.image.repository) (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "sandboxd.portDomain" -}}
{{ .Values.ingress.portDomain | default .Values.ingress.host | trimPrefix "*." | lower }}
{{- end }}
