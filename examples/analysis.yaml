# Analyses one of the made-up sessions in examples/sessions.
apiVersion: protocols.cognition.io/v1alpha1
kind: ProtocolAnalysis
metadata:
  name: example
spec:
  sessionId: both-protocols
  thresholds:
    - metric: ConcordWorstOffSatisfaction
      min: 0.7
