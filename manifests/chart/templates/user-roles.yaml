{{- $read := list "get" "list" "watch" }}
{{- $roles := dict
  "viewer" (dict "joins" "view" "verbs" $read)
  "editor" (dict "joins" "edit" "verbs" (concat $read (list "create" "update" "patch" "delete" "deletecollection")))
}}
{{- range $name, $role := $roles }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "cognition-protocols.clusterName" $ }}-{{ $name }}
  labels:
    {{- include "cognition-protocols.labels" $ | nindent 4 }}
    {{- if $.Values.rbac.aggregate }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role.joins }}: "true"
    {{- end }}
rules:
  - apiGroups: [protocols.cognition.io]
    resources: [protocolanalyses, protocolmonitors, cognitionprotocols]
    verbs: [{{ join ", " $role.verbs }}]
{{- end }}
