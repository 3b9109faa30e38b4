{{/*
A role and its binding to one component's ServiceAccount. Takes root; component and purpose, which
name the rules in accounts.yaml; and namespace, which is empty for the whole cluster.
*/}}
{{- define "cognition-protocols.grant" -}}
{{- $kind := empty .namespace | ternary "ClusterRole" "Role" -}}
{{- $prefix := eq .namespace .root.Release.Namespace | ternary "cognition-protocols.name" "cognition-protocols.clusterName" -}}
{{- $name := printf "%s-%s-%s" (include $prefix .root) .component .purpose -}}
{{- $metadata := dict "name" $name "labels" (include "cognition-protocols.labels" .root | fromYaml) -}}
{{- with .namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- include (printf "cognition-protocols.rules.%s.%s" .component .purpose) . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "cognition-protocols.name" .root }}-{{ .component }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end -}}
