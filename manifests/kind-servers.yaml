# Neo4j and RabbitMQ for `make test-kind`. They keep no data.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: neo4j
spec:
  selector:
    matchLabels: {app: neo4j}
  template:
    metadata:
      labels: {app: neo4j}
    spec:
      # Neo4j would take its own Service's NEO4J_PORT_* for settings, and refuse to start.
      enableServiceLinks: false
      containers:
        - name: neo4j
          image: neo4j:5.26.35-community
          env:
            - name: NEO4J_AUTH
              valueFrom:
                secretKeyRef: {name: cognition-protocols-neo4j, key: NEO4J_AUTH}
          readinessProbe:
            tcpSocket: {port: 7687}
            periodSeconds: 2
---
apiVersion: v1
kind: Service
metadata:
  name: neo4j
spec:
  type: NodePort
  selector: {app: neo4j}
  ports:
    - {port: 7687, nodePort: 30687}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rabbitmq
spec:
  selector:
    matchLabels: {app: rabbitmq}
  template:
    metadata:
      labels: {app: rabbitmq}
    spec:
      containers:
        - name: rabbitmq
          image: rabbitmq:4.4.2
          env:
            - name: RABBITMQ_DEFAULT_USER
              valueFrom:
                secretKeyRef: {name: cognition-protocols-rabbitmq, key: username}
            - name: RABBITMQ_DEFAULT_PASS
              valueFrom:
                secretKeyRef: {name: cognition-protocols-rabbitmq, key: password}
          readinessProbe:
            tcpSocket: {port: 5672}
            periodSeconds: 2
---
apiVersion: v1
kind: Service
metadata:
  name: rabbitmq
spec:
  type: NodePort
  selector: {app: rabbitmq}
  ports:
    - {port: 5672, nodePort: 30672}
