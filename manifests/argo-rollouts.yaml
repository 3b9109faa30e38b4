# Stops a canary when `compare` says that it is worse. See docs/guides/compare.md.
#
#   worse, in any measure                     Failed: the rollout is aborted
#   else unknown, changed, or values missing  Inconclusive: the rollout waits for a person
#   no answer, or a missing version           Error: the rollout is aborted after five tries
apiVersion: argoproj.io/v1alpha1
kind: AnalysisTemplate
metadata:
  name: cognition-protocols-compare
spec:
  # They go into the URL as they are: write %2B for a plus.
  args:
    # The two values of `label`.
    - name: stable
    - name: canary
    # The measures that decide, with commas between.
    - name: measures
    - {name: label, value: service.version}
    # How long to collect sessions, in m or h.
    - {name: period, value: 1h}
    # More of the query, such as &where=service.name=checkout
    - {name: filters, value: ""}
    - name: url
      value: http://cognition-protocols-serve.cognition-protocols.svc:8484
    - name: token
      valueFrom:
        secretKeyRef: {name: cognition-protocols-serve, key: token}
  metrics:
    # It looks once. Each further look would raise the chance of a false alarm.
    - name: compare
      initialDelay: "{{args.period}}"
      failureCondition: any(result.comparisons, .verdict == 'worse')
      successCondition: >-
        len(result.comparisons) > 0
        && all(result.comparisons, .verdict in ['better', 'no-difference'])
        && none(result.warningCodes, # in ['ReadError', 'UnevenMissingValues'])
      provider:
        web:
          url: "{{args.url}}/api/v1/compare?by={{args.label}}&baseline={{args.stable}}\
            &where={{args.label}}={{args.stable}}&where={{args.label}}={{args.canary}}\
            &measure={{args.measures}}&since={{args.period}}{{args.filters}}"
          headers:
            - {key: Authorization, value: "Bearer {{args.token}}"}
          timeoutSeconds: 120
