apiVersion: protocols.cognition.io/v1alpha1
kind: ProtocolMonitor
metadata:
  name: agreements
spec:
  # The example sessions are few and old. The defaults are 24h and 20.
  window: 9999d
  minSessions: 2
  objectives:
    - {measure: concord/ConcordWorstOffAboveTau, min: 1}
    - {measure: tokens, max: 200000}
