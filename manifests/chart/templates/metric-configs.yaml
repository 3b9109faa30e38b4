{{- if or .Values.metricConfigs.accord .Values.metricConfigs.concord }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "cognition-protocols.name" . }}-metric-configs
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "cognition-protocols.labels" . | nindent 4 }}
data:
  {{- range $protocol, $metrics := pick .Values.metricConfigs "accord" "concord" }}
  {{- if $metrics }}
  {{ $protocol }}_mce_config.yaml: |
    metrics:
      Session: {{- toYaml $metrics | nindent 8 }}
  {{- end }}
  {{- end }}
{{- end }}
