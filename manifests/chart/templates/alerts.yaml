{{- if .Values.prometheusRule.enabled }}
{{- $name := include "cognition-protocols.name" . }}
{{- $ours := printf "namespace=%q, job=\"%s-metrics\"" .Release.Namespace $name }}
{{- $monitor := "{{ $labels.monitor_namespace }}/{{ $labels.monitor }}" }}
{{- $describe := "`kubectl describe pm -n {{ $labels.monitor_namespace }} {{ $labels.monitor }}`" }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) .Values.prometheusRule.labels (include "cognition-protocols.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  groups:
    - name: cognition-protocols
      rules:
        - alert: CognitionProtocolsShardDown
          expr: (sum(cognition_protocols_leader{ {{- $ours -}} }) or vector(0)) < {{ int .Values.shards }}
          for: 5m
          labels: {severity: critical, namespace: {{ .Release.Namespace | quote }}}
          annotations:
            summary: A shard has no active operator, so its analyses wait.
            description: Look at the operator's pods and Leases.
        - alert: CognitionProtocolsGraphUnavailable
          expr: sum by (namespace) (increase(cognition_protocols_retries_total{ {{- $ours }}, reason="GraphUnavailable"}[10m])) > 0
          for: 15m
          labels: {severity: critical}
          annotations:
            summary: The operator cannot reach Neo4j.
            description: Analyses wait, and go on when it is back. Their Ready condition has the cause.
        - alert: CognitionProtocolsAnalysesFailing
          expr: >-
            sum by (namespace) (increase(cognition_protocols_analyses_total{ {{- $ours }}, outcome="failed"}[30m]))
            / sum by (namespace) (increase(cognition_protocols_analyses_total{ {{- $ours -}} }[30m])) > 0.1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: More than a tenth of the analyses fail for good.
            description: Their Stalled condition has the cause.
        - alert: CognitionProtocolsBacklog
          expr: sum by (namespace) (cognition_protocols_queue_depth{ {{- $ours -}} }) > 500
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: Analyses arrive faster than they finish.
            description: Unless a backfill is running, add shards.
        # The range bridges a change of leader, which would otherwise resolve and repeat the alert.
        - alert: CognitionProtocolsMonitorFailed
          expr: max by (namespace, monitor_namespace, monitor) (max_over_time(cognition_protocols_monitor_passed{ {{- $ours }}, status="false"}[2m])) == 1
          labels: {severity: warning}
          annotations:
            summary: The monitor {{ $monitor }} failed.
            description: See the values and the offending sessions with {{ $describe }}.
        - alert: CognitionProtocolsMonitorUnknown
          expr: max by (namespace, monitor_namespace, monitor) (cognition_protocols_monitor_passed{ {{- $ours }}, status="unknown"}) == 1
          for: 1h
          labels: {severity: info}
          annotations:
            summary: The monitor {{ $monitor }} has had no result for an hour.
            description: See the reason with {{ $describe }}.
        {{- if (.Values.intake).enabled }}
        - alert: CognitionProtocolsIntakeRefusing
          expr: sum by (namespace) (increase(cognition_protocols_intake_requests_total{ {{- $ours }}, outcome!="accepted"}[10m])) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: The intake keeps refusing requests, so spans may be lost.
            description: The outcome label has the cause. For unavailable, look at Neo4j or add replicas.
        {{- end }}
        {{- if .Values.bridge.enabled }}
        - alert: CognitionProtocolsBridgeDown
          expr: absent(up{ {{- $ours }}, container="bridge"} == 1)
          for: 5m
          labels: {severity: critical, namespace: {{ .Release.Namespace | quote }}}
          annotations:
            summary: The bridge is not running, so messages wait in RabbitMQ.
            description: Look at the bridge's pod.
        - alert: CognitionProtocolsDeadLetters
          expr: max by (namespace) (cognition_protocols_broker_messages{ {{- $ours }}, queue="dead"}) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: The dead queue holds messages.
            description: See why with cognition-protocols dead-letters list --input-queue {{ .Values.bridge.inputQueue }}.
        {{- end }}
{{- end }}
