{{- /* What values.schema.json cannot say, or could only say by repeating a password. */}}
{{- $v := .Values }}

{{- if and $v.watch.allNamespaces $v.watch.namespaces }}
{{- fail "watch.namespaces must be empty when watch.allNamespaces is true" }}
{{- end }}

{{- if contains "@" $v.neo4j.uri }}
{{- fail "neo4j.uri must not contain credentials; put them in the Secret that neo4j.existingSecret names" }}
{{- end }}
{{- if not (regexMatch `^(bolt|neo4j)(\+s|\+ssc)?://([\w.-]+|\[[0-9A-Fa-f:]+\])(:[0-9]{1,5})?/?(\?\S*)?$` $v.neo4j.uri) }}
{{- fail "neo4j.uri must be bolt://host:port or neo4j://host:port, with +s after the scheme for TLS" }}
{{- end }}
{{- if not (regexMatch `^([\w.-]+|\[[0-9A-Fa-f:]+\])$` $v.rabbitmq.host) }}
{{- fail "rabbitmq.host must be a host name alone; see rabbitmq.port and rabbitmq.urlKey" }}
{{- end }}
{{- if not (regexMatch `^(https?://\S+)?$` $v.judge.baseUrl) }}
{{- fail "judge.baseUrl must be an http:// or https:// URL" }}
{{- end }}

{{- if and ($v.intake).enabled (not (regexMatch `^(https?://[^\s@?]+)?$` $v.intake.results.endpoint)) }}
{{- fail "intake.results.endpoint must be an http:// or https:// URL with no credentials; see intake.results.existingSecret" }}
{{- end }}

{{- if and ($v.serve).enabled (not (regexMatch `^(https?://[^\s@?#]+)?$` $v.serve.url)) }}
{{- fail "serve.url must be an http:// or https:// URL with no credentials" }}
{{- end }}

{{- /* A values file has already rounded such a number, or read 1.0 as 1. */}}
{{- if kindIs "float64" $v.image.tag }}
{{- fail "image.tag must be in quotes" }}
{{- end }}

{{- $replies := append $v.bridge.outputQueues $v.bridge.feedbackQueue }}
{{- if has $v.bridge.inputQueue $replies }}
{{- fail "bridge.inputQueue must not also be in bridge.outputQueues or bridge.feedbackQueue" }}
{{- end }}
{{- range $key, $queues := dict "inputQueue" (list $v.bridge.inputQueue) "outputQueues" $v.bridge.outputQueues "feedbackQueue" (list $v.bridge.feedbackQueue) }}
{{- range $queues }}
{{- if hasPrefix "amq." . }}
{{- fail (printf "bridge.%s must not start with amq., which RabbitMQ reserves" $key) }}
{{- end }}
{{- end }}
{{- end }}

{{- if and (or $v.judge.modelKey $v.judge.baseUrlKey) (not $v.judge.existingSecret) }}
{{- fail "judge.modelKey and judge.baseUrlKey need judge.existingSecret" }}
{{- end }}
{{- if and (eq $v.judge.provider "openai_compatible") (not (or $v.judge.baseUrl $v.judge.baseUrlKey)) }}
{{- fail "judge.provider openai_compatible needs judge.baseUrl or judge.baseUrlKey" }}
{{- end }}
{{- if not (or (hasPrefix "openai" $v.judge.provider) $v.judge.model $v.judge.modelKey) }}
{{- fail (printf "judge.provider %s needs judge.model or judge.modelKey" $v.judge.provider) }}
{{- end }}

{{- if and $v.metricConfigs.existingConfigMap (or $v.metricConfigs.accord $v.metricConfigs.concord) }}
{{- fail "metricConfigs.existingConfigMap cannot be combined with metricConfigs.accord or metricConfigs.concord" }}
{{- end }}
{{- $known := .Files.Get "files/metrics.json" | fromJson }}
{{- range $protocol, $metrics := pick $v.metricConfigs "accord" "concord" }}
{{- range $metrics }}
{{- if not (has . (get $known $protocol)) }}
{{- fail (printf "metricConfigs.%s: %q is not one of its metrics; see `cognition-protocols metrics`. A plugin's metrics need metricConfigs.existingConfigMap" $protocol .) }}
{{- end }}
{{- end }}
{{- end }}

{{- if and $v.prometheusRule.enabled (not $v.serviceMonitor.enabled) }}
{{- fail "prometheusRule.enabled needs serviceMonitor.enabled, whose labels the alerts select" }}
{{- end }}
{{- if and $v.serviceMonitor.enabled (not (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1")) }}
{{- fail "serviceMonitor.enabled needs the Prometheus Operator's CRDs; with helm template, add --api-versions monitoring.coreos.com/v1" }}
{{- end }}
