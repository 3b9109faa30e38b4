# A made-up protocol. Use it with `kubectl apply -f` or with `analyze --protocol`.
apiVersion: protocols.cognition.io/v1alpha1
kind: CognitionProtocol
metadata:
  name: handoff
spec:
  skillPrefixes:
    - handoff-
  rubrics:
    - name: HandoffAcknowledged
      question: Did the agent that took over confirm the task and its open points?
