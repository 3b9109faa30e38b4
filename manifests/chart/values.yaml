image:
  # No image is published. Build the Dockerfile, push it, and name it here.
  repository: cognition-protocols
  # By default the chart's appVersion. A digest takes the place of the tag.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Where ProtocolAnalysis resources are handled: by default in the release's namespace. The bridge,
# the intake and `serve` create theirs in the first of `namespaces`, or else in the release's.
watch:
  namespaces: []
  allNamespaces: false

# How many operators are active. Each is a Deployment, and takes its share of the sessions.
shards: 1

# The chart creates no Secret. Those that it names must be in the release's namespace.
neo4j:
  uri: bolt://neo4j:7687
  database: neo4j
  # Empty for a server that asks for no password.
  existingSecret: cognition-protocols-neo4j
  # The key that holds user/password.
  authKey: NEO4J_AUTH

rabbitmq:
  host: rabbitmq
  port: 5672
  vhost: /
  existingSecret: cognition-protocols-rabbitmq
  usernameKey: username
  passwordKey: password
  # A key that holds a whole URL, as TLS needs. It replaces host, vhost, username and password.
  urlKey: ""

# Without a Secret or a baseUrl, judged metrics are skipped.
judge:
  provider: openai
  model: ""
  baseUrl: ""
  existingSecret: ""
  apiKeyKey: apiKey
  # Keys that hold the model's name and the endpoint, in place of `model` and `baseUrl`.
  modelKey: ""
  baseUrlKey: ""
  # Start, and skip judged metrics, while the Secret or its keys are missing.
  optional: false

metricConfigs:
  # The metrics to compute, by name. An empty list means all of the protocol's.
  accord: []
  concord: []
  # Or your own ConfigMap, with accord_mce_config.yaml, concord_mce_config.yaml or both.
  existingConfigMap: ""

# The tools of a harness that is not built in, as in docs/reference/detection.md.
harness:
  # Such as {name: open_playbook, argument: title, refusals: [No such playbook]}.
  skillTools: []
  # Such as {name: terminal, argument: line}.
  shellTools: []
  otherTools: []
  # Such as {heading: "Playbooks:", entry: "* {skill} -"}.
  listings: []
  otherLists: []

# More resource attributes to make labels of, such as [k8s.namespace.name]. See docs/guides/analyze.md.
labelAttributes: []
prices:
  # Your own rates in dollars for a million tokens, such as {name: our-llama, input: 0.2, output: 1}.
  models: []

logLevel: INFO

operator:
  # For each shard. One is active, and the others wait for its Lease.
  replicas: 1
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}
  # Any variable of docs/reference/configuration.md. It replaces one of the same name that the chart sets.
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  serviceAccountAnnotations: {}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []

bridge:
  # Without it, RabbitMQ is not needed.
  enabled: true
  inputQueue: new_session_to_cognition_protocols
  outputQueues: []
  feedbackQueue: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  serviceAccountAnnotations: {}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []

# Takes traces over OTLP, on ports 4318 (HTTP) and 4317 (gRPC) of the Service NAME-intake.
intake:
  enabled: true
  replicas: 1
  quietSeconds: 30
  keepDays: 30
  token:
    # Without it, the intake accepts unauthenticated requests.
    enabled: true
    # Until it exists, every sender is refused.
    existingSecret: cognition-protocols-intake
    key: token
  tls:
    # A Secret with tls.crt and tls.key, such as cert-manager writes. It turns on TLS on both ports.
    existingSecret: ""
  results:
    # An OTLP/HTTP receiver that gets the scored metrics as events.
    endpoint: ""
    # Its key holds name=value pairs for the requests' headers.
    existingSecret: ""
    headersKey: headers
  resources:
    requests: {cpu: 250m, memory: 384Mi}
    limits: {memory: 2Gi}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  serviceAccountAnnotations: {}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []

# The page, the HTTP API, MCP and A2A, on port 8484 of the Service NAME-serve. See docs/guides/serve.md.
serve:
  enabled: true
  replicas: 1
  token:
    # Whoever has it reads every session. Until it exists, everyone is refused.
    existingSecret: cognition-protocols-serve
    key: token
  # Require no token, because a proxy authenticates users. Let nothing else reach the Service.
  behindProxy: false
  # The server's external URL, such as that of your Ingress.
  url: ""
  # Without it, results are served and conversations are not.
  content: true
  # Without it, A2A answers from stored results, and the pod gets no role.
  createAnalyses: true
  resources:
    requests: {cpu: 100m, memory: 384Mi}
    limits: {memory: 2Gi}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  serviceAccountAnnotations: {}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []

# Set runAsUser and runAsGroup to null where the cluster assigns them.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}

crds:
  # Helm upgrades them with the release. Turn this off if something else manages them.
  install: true
  # Removing a CRD deletes every resource of its kind, so an uninstall leaves them.
  keep: true

rbac:
  # Add the viewer and editor roles to Kubernetes' view, edit and admin. Read docs/guides/install.md first.
  aggregate: false

networkPolicy:
  enabled: false
  # NetworkPolicy peers that may read /metrics. With none, nobody may.
  metricsFrom: []
  # Egress is open to DNS, to these ports, and to RabbitMQ's (bridge) or Neo4j's (the others).
  apiServerPorts: [443, 6443]
  # More rules for the operator, such as for a judge that is not on port 443.
  extraEgress: []
  # Peers that may send to the intake. With none, nobody may.
  intakeFrom: []
  # More rules for the intake, such as for a results endpoint that is not on port 443.
  intakeEgress: []
  # Peers that may call `serve`. With none, only `kubectl port-forward` reaches it.
  serveFrom: []

# These two need the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
  # Alerts on how the agents fare, beside those on this release's own health.
  sessions: true
# A ConfigMap that Grafana's dashboard sidecar finds by its labels.
grafanaDashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
