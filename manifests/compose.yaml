# The direct worker, the intake and `serve`, with their own Neo4j and RabbitMQ, and no Kubernetes. See docs/guides/install.md.
name: cognition-protocols

services:
  worker: &process
    build: ..
    image: cognition-protocols:local
    pull_policy: build
    entrypoint: [cognition-protocols-worker-cli]
    environment:
      NEO4J_URI: bolt://neo4j:7687
      NEO4J_PASSWORD: ${NEO4J_PASSWORD:?choose a password of 8 or more characters, with no slash}
      RABBITMQ_HOST: rabbitmq
      RABBITMQ_USER: cognition
      RABBITMQ_PASSWORD: ${RABBITMQ_PASSWORD:?choose a password}
      MAX_INFLIGHT_MESSAGES: ${MAX_INFLIGHT_MESSAGES:-4}
      COGNITION_PROTOCOLS_INPUT_QUEUE: ${COGNITION_PROTOCOLS_INPUT_QUEUE:-}
      COGNITION_PROTOCOLS_OUTPUT_QUEUE: ${COGNITION_PROTOCOLS_OUTPUT_QUEUE:-}
      COGNITION_PROTOCOLS_FEEDBACK_QUEUE: ${COGNITION_PROTOCOLS_FEEDBACK_QUEUE:-}
      COGNITION_PROTOCOLS_MONITORING_ADDRESS: 0.0.0.0:8080
      LLM_API_KEY: ${LLM_API_KEY:-}
      LLM_MODEL_NAME: ${LLM_MODEL_NAME:-}
      LLM_BASE_MODEL_URL: ${LLM_BASE_MODEL_URL:-}
    depends_on:
      neo4j: {condition: service_healthy}
      rabbitmq: {condition: service_healthy}
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - from urllib.request import urlopen; urlopen("http://127.0.0.1:8080/readyz")
      interval: 10s
      start_period: 60s
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 45s
    restart: unless-stopped

  intake:
    <<: *process
    # A name of its own, since two builds of one image would race.
    image: cognition-protocols:local-intake
    entrypoint: [cognition-protocols]
    command: [intake, --queue, --host=0.0.0.0]
    environment:
      NEO4J_URI: bolt://neo4j:7687
      NEO4J_PASSWORD: ${NEO4J_PASSWORD:?}
      RABBITMQ_HOST: rabbitmq
      RABBITMQ_USER: cognition
      RABBITMQ_PASSWORD: ${RABBITMQ_PASSWORD:?}
      COGNITION_PROTOCOLS_INPUT_QUEUE: ${COGNITION_PROTOCOLS_INPUT_QUEUE:-}
      COGNITION_PROTOCOLS_INTAKE_TOKEN: ${COGNITION_PROTOCOLS_INTAKE_TOKEN:?choose a random token for senders}
      COGNITION_PROTOCOLS_QUIET_SECONDS: ${COGNITION_PROTOCOLS_QUIET_SECONDS:-}
      COGNITION_PROTOCOLS_KEEP_DAYS: ${COGNITION_PROTOCOLS_KEEP_DAYS:-}
      COGNITION_PROTOCOLS_RESULTS_ENDPOINT: ${COGNITION_PROTOCOLS_RESULTS_ENDPOINT:-}
      COGNITION_PROTOCOLS_RESULTS_HEADERS: ${COGNITION_PROTOCOLS_RESULTS_HEADERS:-}
      COGNITION_PROTOCOLS_MONITORING_ADDRESS: 0.0.0.0:8080
    ports: ["127.0.0.1:4318:4318", "127.0.0.1:4317:4317"]

  serve:
    <<: *process
    image: cognition-protocols:local-serve
    entrypoint: [cognition-protocols]
    command: [serve, --host=0.0.0.0]
    environment:
      NEO4J_URI: bolt://neo4j:7687
      NEO4J_PASSWORD: ${NEO4J_PASSWORD:?}
      COGNITION_PROTOCOLS_SERVE_TOKEN: ${COGNITION_PROTOCOLS_SERVE_TOKEN:?choose a random token for the page}
      COGNITION_PROTOCOLS_SERVE_CONTENT: ${COGNITION_PROTOCOLS_SERVE_CONTENT:-}
      COGNITION_PROTOCOLS_MONITORING_ADDRESS: 0.0.0.0:8080
    ports: ["127.0.0.1:8484:8484"]

  neo4j:
    image: neo4j:5.26.35-community
    environment:
      NEO4J_AUTH: neo4j/${NEO4J_PASSWORD:?}
    ports: ["127.0.0.1:7687:7687", "127.0.0.1:7474:7474"]
    volumes: ["neo4j:/data"]
    healthcheck:
      test: [CMD, bash, -c, ": < /dev/tcp/127.0.0.1/7687"]
      interval: 5s
      start_period: 120s
    restart: unless-stopped

  rabbitmq:
    image: rabbitmq:4.4.2
    # RabbitMQ keeps its data under the host's name.
    hostname: rabbitmq
    environment:
      RABBITMQ_DEFAULT_USER: cognition
      RABBITMQ_DEFAULT_PASS: ${RABBITMQ_PASSWORD:?}
    ports: ["127.0.0.1:5672:5672"]
    volumes: ["rabbitmq:/var/lib/rabbitmq"]
    healthcheck:
      # Not rabbitmq-diagnostics: run as root during the first start, it makes an unreadable cookie.
      test: [CMD, bash, -c, ": < /dev/tcp/127.0.0.1/5672"]
      interval: 5s
      start_period: 60s
    restart: unless-stopped

volumes:
  neo4j:
  rabbitmq:
