# The Services and Secrets of the platform's own chart. Install into the platform's namespace.
neo4j:
  uri: bolt://scope-neo4j:7687
  existingSecret: scope-neo4j-auth
rabbitmq:
  host: scope-rabbitmq
  existingSecret: scope-rabbitmq-secret
judge:
  existingSecret: scope-llm-secret
  apiKeyKey: llmGatewayApiKey
  modelKey: llmModelName
  baseUrlKey: llmGatewayBaseUrl
  optional: true
