{{- define "cognition-protocols.rules.operator.analyses" -}}
- apiGroups: [protocols.cognition.io]
  resources: [protocolanalyses]
  verbs: [get, list, watch, delete]
- apiGroups: [protocols.cognition.io]
  resources: [protocolanalyses/status]
  verbs: [patch]
- apiGroups: [protocols.cognition.io]
  resources: [protocolmonitors]
  verbs: [list, watch]
- apiGroups: [protocols.cognition.io]
  resources: [protocolmonitors/status]
  verbs: [patch]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
{{- end }}

{{- define "cognition-protocols.rules.operator.protocols" -}}
- apiGroups: [protocols.cognition.io]
  resources: [cognitionprotocols]
  verbs: [get, list, watch]
- apiGroups: [protocols.cognition.io]
  resources: [cognitionprotocols/status]
  verbs: [patch]
{{- end }}

{{- define "cognition-protocols.rules.operator.leases" -}}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create, get, update]
{{- end }}

{{- define "cognition-protocols.rules.bridge.analyses" -}}
- apiGroups: [protocols.cognition.io]
  resources: [protocolanalyses]
  verbs: [create, get, list, watch, patch, delete]
{{- end }}

{{- define "cognition-protocols.rules.intake.analyses" -}}
{{- include "cognition-protocols.rules.bridge.analyses" . }}
{{- end }}

{{- define "cognition-protocols.rules.serve.analyses" -}}
{{- include "cognition-protocols.rules.bridge.analyses" . }}
{{- end }}

{{- define "cognition-protocols.rules.intake.reruns" -}}
- apiGroups: [protocols.cognition.io]
  resources: [protocolanalyses]
  verbs: [list, patch]
{{- end }}

{{- range $component := include "cognition-protocols.components" . | splitList " " }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "cognition-protocols.name" $ }}-{{ $component }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "cognition-protocols.labels" $ | nindent 4 }}
  {{- with (get $.Values $component).serviceAccountAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- $watched := .Values.watch.namespaces | default (list .Release.Namespace) }}
{{- range .Values.watch.allNamespaces | ternary (list "") $watched }}
{{- include "cognition-protocols.grant" (dict "root" $ "component" "operator" "purpose" "analyses" "namespace" .) }}
{{- end }}
{{- include "cognition-protocols.grant" (dict "root" . "component" "operator" "purpose" "protocols" "namespace" "") }}
{{- include "cognition-protocols.grant" (dict "root" . "component" "operator" "purpose" "leases" "namespace" .Release.Namespace) }}
{{- if .Values.bridge.enabled }}
{{- include "cognition-protocols.grant" (dict "root" . "component" "bridge" "purpose" "analyses" "namespace" (include "cognition-protocols.bridgeNamespace" .)) }}
{{- end }}
{{- if (.Values.intake).enabled }}
{{- include "cognition-protocols.grant" (dict "root" . "component" "intake" "purpose" "analyses" "namespace" (first $watched)) }}
{{- range .Values.watch.allNamespaces | ternary (list "") (rest $watched) }}
{{- include "cognition-protocols.grant" (dict "root" $ "component" "intake" "purpose" "reruns" "namespace" .) }}
{{- end }}
{{- end }}
{{- if and (.Values.serve).enabled .Values.serve.createAnalyses }}
{{- include "cognition-protocols.grant" (dict "root" . "component" "serve" "purpose" "analyses" "namespace" (first $watched)) }}
{{- end }}
