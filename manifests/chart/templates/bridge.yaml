{{- if .Values.bridge.enabled }}
{{- $rabbitmq := .Values.rabbitmq }}
{{- $env := dict
  "COGNITION_PROTOCOLS_INPUT_QUEUE" .Values.bridge.inputQueue
  "COGNITION_PROTOCOLS_OUTPUT_QUEUE" (join "," .Values.bridge.outputQueues)
  "COGNITION_PROTOCOLS_FEEDBACK_QUEUE" .Values.bridge.feedbackQueue
}}
{{- if $rabbitmq.urlKey }}
{{- $_ := set $env "RABBITMQ_URL" (dict "name" $rabbitmq.existingSecret "key" $rabbitmq.urlKey) }}
{{- else }}
{{- $_ := set $env "RABBITMQ_HOST" $rabbitmq.host }}
{{- $_ := set $env "RABBITMQ_PORT" (int $rabbitmq.port) }}
{{- $_ := set $env "RABBITMQ_VHOST" $rabbitmq.vhost }}
{{- $_ := set $env "RABBITMQ_USER" (dict "name" $rabbitmq.existingSecret "key" $rabbitmq.usernameKey) }}
{{- $_ := set $env "RABBITMQ_PASSWORD" (dict "name" $rabbitmq.existingSecret "key" $rabbitmq.passwordKey) }}
{{- end }}
{{- /* Never two at once: each would publish the answer for every analysis that ends. */}}
{{ include "cognition-protocols.deployment" (dict
  "root" .
  "component" "bridge"
  "name" (printf "%s-bridge" (include "cognition-protocols.name" .))
  "replicas" 1
  "strategy" "Recreate"
  "args" (list "bridge" (printf "--namespace=%s" (include "cognition-protocols.bridgeNamespace" .)))
  "env" $env
) }}
{{- end }}
