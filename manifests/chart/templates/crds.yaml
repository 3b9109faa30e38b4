{{- /* Templates, because Helm never upgrades what is in a chart's crds folder. */}}
{{- if .Values.crds.install }}
{{- range $path, $_ := .Files.Glob "files/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- /* Kubernetes 1.29 refuses the field. */}}
{{- if semverCompare "<1.30-0" $.Capabilities.KubeVersion.Version }}
{{- $_ := unset (first $crd.spec.versions) "selectableFields" }}
{{- end }}
{{- if $.Values.crds.keep }}
{{- $_ := merge $crd.metadata (dict "annotations" (dict "helm.sh/resource-policy" "keep")) }}
{{- end }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
