# Rendered from the chart's default values by `make generate`. Do not edit.
apiVersion: v1
kind: Namespace
metadata:
  name: cognition-protocols
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cognition-protocols-operator
  namespace: cognition-protocols
  labels:
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/version: 0.3.0
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cognition-protocols-bridge
  namespace: cognition-protocols
  labels:
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/version: 0.3.0
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cognition-protocols-intake
  namespace: cognition-protocols
  labels:
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/version: 0.3.0
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cognition-protocols-serve
  namespace: cognition-protocols
  labels:
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/version: 0.3.0
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: cognitionprotocols.protocols.cognition.io
spec:
  group: protocols.cognition.io
  names:
    kind: CognitionProtocol
    plural: cognitionprotocols
    singular: cognitionprotocol
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.skillPrefixes
      name: Prefixes
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.revision
      name: Revision
      type: string
    - jsonPath: .status.conditions[?(@.type=="Reanalyzed")].status
      name: Reanalyzed
      type: string
    - jsonPath: .status.conditions[?(@.type=="Reanalyzed")].message
      name: Progress
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Declares a protocol by its skills and rules. The resource's name is the protocol's.
        properties:
          spec:
            description: How to recognise the protocol, and what to ask about a session that used it.
            properties:
              reanalyzeJudgeSessions:
                default: 0
                description: For how many of those sessions the judge may be asked, per revision.
                maximum: 2147483647
                minimum: 0
                type: integer
              reanalyzeWindow:
                description: 'The operator applies each new revision to the stored sessions that started
                  within this duration, such as 720h or 30d. Default: to none.'
                pattern: ^[1-9][0-9]{0,4}[smhdw]$
                type: string
              rubrics:
                description: Judged metrics. One call to the judge answers them all.
                items:
                  description: A question that the judge scores from 0 to 1.
                  properties:
                    name:
                      description: The name of the metric. It cannot contain /, <, > or =.
                      maxLength: 63
                      minLength: 1
                      pattern: ^[^\s/<>=]+( [^\s/<>=]+)*$
                      type: string
                      x-kubernetes-validations:
                      - message: is the name of a general metric
                        rule: '!(self in [''AgentsActivated'', ''ScriptCalls'', ''ScriptFailures'', ''TokensWhileActive''])'
                    question:
                      description: What the judge is asked about the session. Yes scores 1, and no scores
                        0.
                      maxLength: 2000
                      minLength: 1
                      pattern: \S
                      type: string
                  required:
                  - name
                  - question
                  type: object
                maxItems: 16
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              rules:
                description: Constraints on what agents did. Each is also a metric of its name.
                items:
                  description: A constraint on the events that match `when`, which are its triggers.
                  properties:
                    description:
                      description: What the rule requires, for readers.
                      maxLength: 2000
                      type: string
                    maxCount:
                      description: The maximum number of triggers.
                      maximum: 1000000
                      minimum: 0
                      type: integer
                    minCount:
                      description: The minimum number of triggers.
                      maximum: 1000000
                      minimum: 0
                      type: integer
                    name:
                      description: The name of the rule, and of its metric.
                      maxLength: 63
                      pattern: ^[A-Za-z][A-Za-z0-9_-]*$
                      type: string
                    per:
                      description: A CEL expression on `event`. `maxCount` applies to each of its values.
                      maxLength: 1024
                      minLength: 1
                      type: string
                    requireAfter:
                      description: An event that must follow each trigger.
                      properties:
                        agents:
                          description: 'Globs on the event''s agent. Default: all agents.'
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        commands:
                          description: Each is a program, then words that its arguments contain in that
                            order.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        delegations:
                          description: Globs on the agent that work was handed to.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        messages:
                          description: The senders of a message.
                          items:
                            enum:
                            - user
                            - agent
                            type: string
                          maxItems: 64
                          type: array
                        reads:
                          description: Globs on the path of a file that was read.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        skills:
                          description: Globs on the name of an activated skill.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        tools:
                          description: Globs on a tool's name. Its namespace is optional.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        where:
                          description: A CEL condition on `event`. Outside `when`, it can also read `trigger`.
                          maxLength: 1024
                          minLength: 1
                          type: string
                        writes:
                          description: Globs on the path of a file that was written.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                      type: object
                    requireBefore:
                      description: An event that must precede each trigger.
                      properties:
                        agents:
                          description: 'Globs on the event''s agent. Default: all agents.'
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        commands:
                          description: Each is a program, then words that its arguments contain in that
                            order.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        delegations:
                          description: Globs on the agent that work was handed to.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        messages:
                          description: The senders of a message.
                          items:
                            enum:
                            - user
                            - agent
                            type: string
                          maxItems: 64
                          type: array
                        reads:
                          description: Globs on the path of a file that was read.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        skills:
                          description: Globs on the name of an activated skill.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        tools:
                          description: Globs on a tool's name. Its namespace is optional.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        where:
                          description: A CEL condition on `event`. Outside `when`, it can also read `trigger`.
                          maxLength: 1024
                          minLength: 1
                          type: string
                        writes:
                          description: Globs on the path of a file that was written.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                      type: object
                    since:
                      description: The `requireBefore` event must follow the last such event before the
                        trigger.
                      properties:
                        agents:
                          description: 'Globs on the event''s agent. Default: all agents.'
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        commands:
                          description: Each is a program, then words that its arguments contain in that
                            order.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        delegations:
                          description: Globs on the agent that work was handed to.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        messages:
                          description: The senders of a message.
                          items:
                            enum:
                            - user
                            - agent
                            type: string
                          maxItems: 64
                          type: array
                        reads:
                          description: Globs on the path of a file that was read.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        skills:
                          description: Globs on the name of an activated skill.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        tools:
                          description: Globs on a tool's name. Its namespace is optional.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        where:
                          description: A CEL condition on `event`. Outside `when`, it can also read `trigger`.
                          maxLength: 1024
                          minLength: 1
                          type: string
                        writes:
                          description: Globs on the path of a file that was written.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                      type: object
                    until:
                      description: The `requireAfter` event must precede the first such event after the
                        trigger.
                      properties:
                        agents:
                          description: 'Globs on the event''s agent. Default: all agents.'
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        commands:
                          description: Each is a program, then words that its arguments contain in that
                            order.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        delegations:
                          description: Globs on the agent that work was handed to.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        messages:
                          description: The senders of a message.
                          items:
                            enum:
                            - user
                            - agent
                            type: string
                          maxItems: 64
                          type: array
                        reads:
                          description: Globs on the path of a file that was read.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        skills:
                          description: Globs on the name of an activated skill.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        tools:
                          description: Globs on a tool's name. Its namespace is optional.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        where:
                          description: A CEL condition on `event`. Outside `when`, it can also read `trigger`.
                          maxLength: 1024
                          minLength: 1
                          type: string
                        writes:
                          description: Globs on the path of a file that was written.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                      type: object
                    when:
                      description: The events that trigger the rule.
                      properties:
                        agents:
                          description: 'Globs on the event''s agent. Default: all agents.'
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        commands:
                          description: Each is a program, then words that its arguments contain in that
                            order.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        delegations:
                          description: Globs on the agent that work was handed to.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        messages:
                          description: The senders of a message.
                          items:
                            enum:
                            - user
                            - agent
                            type: string
                          maxItems: 64
                          type: array
                        reads:
                          description: Globs on the path of a file that was read.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        skills:
                          description: Globs on the name of an activated skill.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        tools:
                          description: Globs on a tool's name. Its namespace is optional.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                        where:
                          description: A CEL condition on `event`. Outside `when`, it can also read `trigger`.
                          maxLength: 1024
                          minLength: 1
                          type: string
                        writes:
                          description: Globs on the path of a file that was written.
                          items:
                            maxLength: 256
                            minLength: 1
                            pattern: \S
                            type: string
                          maxItems: 64
                          type: array
                      type: object
                  required:
                  - name
                  - when
                  type: object
                maxItems: 64
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              selector:
                description: 'The sessions that the protocol applies to, by label. Default: all.'
                properties:
                  matchExpressions:
                    description: Other conditions on labels.
                    items:
                      description: A condition on one label.
                      properties:
                        key:
                          description: The label's key.
                          maxLength: 128
                          minLength: 1
                          type: string
                        operator:
                          description: How the label relates to `values`.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: Required for In and NotIn, and otherwise empty.
                          items:
                            type: string
                          maxItems: 64
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    maxItems: 64
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: Labels that the session must have.
                    type: object
                type: object
              skillPrefixes:
                description: A skill belongs to the protocol if its name is, or starts with, one of these.
                  They are literal and case-sensitive, and contain no space or *. Without them, the protocol
                  applies to every selected session.
                items:
                  maxLength: 128
                  minLength: 1
                  pattern: ^[^\s*]+$
                  type: string
                maxItems: 32
                minItems: 1
                type: array
              steps:
                description: What agents should do, in order. Each is the literal name of a skill, a script,
                  a program or a tool. A script or a program may be followed by arguments that it must
                  be given.
                items:
                  maxLength: 128
                  minLength: 1
                  pattern: ^[^\s*]+( [^\s*]+)*$
                  type: string
                maxItems: 16
                type: array
                x-kubernetes-validations:
                - message: a step is repeated
                  rule: self.all(a, self.exists_one(b, a == b))
            type: object
            x-kubernetes-validations:
            - message: needs skillPrefixes, rules, steps or rubrics
              rule: has(self.skillPrefixes) || has(self.rules) || has(self.steps) || has(self.rubrics)
            - message: a rubric cannot have the name of a step metric
              rule: '!has(self.steps) || size(self.steps) == 0 || !has(self.rubrics) || self.rubrics.all(r,
                !r.name.matches(''^(StepsCompleted|StepCompletion|StepReached|StepOrderViolations|Step[0-9]+Tokens)$''))'
          status:
            default: {}
            description: Whether the operator uses the definition.
            properties:
              conditions:
                description: Ready; Stalled if the definition was rejected; and Reanalyzed if it has a
                  `reanalyzeWindow`.
                items:
                  description: One aspect of the resource's state.
                  properties:
                    lastTransitionTime:
                      description: When the condition's status last changed.
                      format: date-time
                      type: string
                    message:
                      description: Why, for people.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that this condition describes.
                      type: integer
                    reason:
                      description: A machine-readable reason in CamelCase.
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    type:
                      description: The aspect.
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              observedGeneration:
                default: 0
                description: The generation of the spec that this status describes.
                type: integer
              reanalysis:
                description: The progress of `reanalyzeWindow`, if it is set.
                properties:
                  expired:
                    default: 0
                    description: The sessions that stay stale, as their content expired.
                    type: integer
                  failed:
                    default: 0
                    description: The sessions whose analysis failed. `backfill` finds them.
                    type: integer
                  judged:
                    default: 0
                    description: The used part of `reanalyzeJudgeSessions`.
                    type: integer
                  revision:
                    description: The revision that is applied.
                    type: string
                  shards:
                    description: Each shard's progress.
                    items:
                      description: The progress of one shard.
                      properties:
                        cursor:
                          default: 0
                          description: The hash range of session ids, of 65,536, at which the shard resumes.
                          type: integer
                        done:
                          default: false
                          description: Whether the shard has processed all of its sessions.
                          type: boolean
                        error:
                          description: The error after which the shard is retrying.
                          type: string
                        expired:
                          default: 0
                          description: The sessions that stay stale, as their content expired.
                          type: integer
                        failed:
                          default: 0
                          description: The sessions whose analysis failed. `backfill` finds them.
                          type: integer
                        shard:
                          description: The index of the shard.
                          type: integer
                        shardCount:
                          description: The number of shards when it ran.
                          type: integer
                        skipped:
                          default: 0
                          description: The sessions that were deleted, have changed, or got a newer result.
                          type: integer
                        total:
                          default: 0
                          description: The stale sessions that were found in the window.
                          type: integer
                        unjudged:
                          default: 0
                          description: The updated sessions whose rubrics were skipped for lack of a judge
                            budget.
                          type: integer
                        updated:
                          default: 0
                          description: The sessions that now have a result of this revision.
                          type: integer
                      required:
                      - shard
                      - shardCount
                      type: object
                    type: array
                  since:
                    description: The start of that window.
                    format: date-time
                    type: string
                  skipped:
                    default: 0
                    description: The sessions that were deleted, have changed, or got a newer result.
                    type: integer
                  total:
                    default: 0
                    description: The stale sessions that were found in the window.
                    type: integer
                  unjudged:
                    default: 0
                    description: The updated sessions whose rubrics were skipped for lack of a judge budget.
                    type: integer
                  updated:
                    default: 0
                    description: The sessions that now have a result of this revision.
                    type: integer
                  window:
                    description: The `reanalyzeWindow` that it is applied to.
                    type: string
                required:
                - revision
                - window
                - since
                type: object
              revision:
                description: The hash of the spec that results of this generation record.
                type: string
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: protocolanalyses.protocols.cognition.io
spec:
  group: protocols.cognition.io
  names:
    kind: ProtocolAnalysis
    plural: protocolanalyses
    shortNames:
    - pa
    singular: protocolanalysis
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.sessionId
      name: Session
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.protocolsActivated
      name: Activated
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=="Passed")].status
      name: Passed
      priority: 1
      type: string
    - jsonPath: .status.attempts
      name: Attempts
      priority: 1
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.staleProtocols
      name: Stale
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Finds the coordination protocols of one recorded session, and computes their metrics.
        properties:
          spec:
            description: What to analyse, and how. Any change starts the analysis afresh.
            properties:
              backoffLimit:
                default: 8
                description: The maximum number of retries after a failed attempt.
                maximum: 2147483647
                minimum: 0
                type: integer
              evaluate:
                description: The protocols whose metrics are computed, if the session activated them.
                  By default all; with an empty list, none. Detection always covers every protocol.
                items:
                  maxLength: 253
                  minLength: 1
                  type: string
                maxItems: 64
                type: array
              failOn:
                description: With Unknown, the Passed condition of an analysis that has ended is False,
                  not Unknown, if a threshold could not be measured.
                enum:
                - Unknown
                - unknown
                type: string
              judgePolicy:
                default: IfNeeded
                description: 'When to call the judge model: IfNeeded reuses stored verdicts that still
                  match, Always requests new verdicts, and Never uses only stored verdicts.'
                enum:
                - IfNeeded
                - Always
                - Never
                type: string
              requestId:
                description: Any text. Change it to run the analysis again.
                maxLength: 253
                type: string
              require:
                description: Protocols that the session must have used, or the Passed condition is False.
                items:
                  maxLength: 253
                  minLength: 1
                  type: string
                maxItems: 64
                type: array
              sessionId:
                description: The id of the session in the graph. It cannot be changed.
                maxLength: 512
                minLength: 1
                type: string
                x-kubernetes-validations:
                - message: sessionId cannot be changed; create another ProtocolAnalysis
                  rule: self == oldSelf
              suspend:
                default: false
                description: If true, the running attempt is stopped and no new attempt starts.
                type: boolean
              thresholds:
                description: Bounds on metrics, reported by the Passed condition. A failed threshold does
                  not cause a retry.
                items:
                  description: Bounds on one metric. Both are inclusive.
                  properties:
                    max:
                      description: The highest value that passes.
                      type: number
                    metric:
                      description: A name that `cognition-protocols metrics` lists.
                      maxLength: 253
                      minLength: 1
                      type: string
                    min:
                      description: The lowest value that passes.
                      type: number
                    protocol:
                      description: The protocol that defines the metric. By default, every protocol with
                        this metric.
                      maxLength: 253
                      minLength: 1
                      type: string
                  required:
                  - metric
                  type: object
                  x-kubernetes-validations:
                  - message: a threshold needs min, max or both
                    rule: has(self.min) || has(self.max)
                  - message: min must not be greater than max
                    rule: '!has(self.min) || !has(self.max) || self.min <= self.max'
                maxItems: 64
                type: array
              timeoutSeconds:
                default: 600
                description: The timeout of one attempt, in seconds.
                maximum: 2147483647
                minimum: 1
                type: integer
              ttlSecondsAfterFinished:
                description: Deletes this resource this many seconds after it succeeded or failed. Its
                  reports stay in the graph. By default it is kept.
                maximum: 2147483647
                minimum: 0
                type: integer
            required:
            - sessionId
            type: object
          status:
            default: {}
            description: How far the analysis is, and what it found. The graph holds the full reports.
            properties:
              attempts:
                default: 0
                description: The number of attempts for this generation, including a running attempt.
                type: integer
              completionTime:
                description: When the analysis succeeded, or failed permanently.
                format: date-time
                type: string
              conditions:
                description: Ready, Reconciling and Stalled, as kstatus reads them; Detected and Evaluated;
                  and Passed if the spec has thresholds or required protocols.
                items:
                  description: One aspect of the resource's state.
                  properties:
                    lastTransitionTime:
                      description: When the condition's status last changed.
                      format: date-time
                      type: string
                    message:
                      description: Why, for people.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that this condition describes.
                      type: integer
                    reason:
                      description: A machine-readable reason in CamelCase.
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    type:
                      description: The aspect.
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              judge:
                description: What the last attempt asked of the judge model.
                properties:
                  calls:
                    description: Requests that the model answered.
                    type: integer
                  completionTokens:
                    description: Output tokens received from the model.
                    type: integer
                  model:
                    description: The name of the model.
                    type: string
                  promptTokens:
                    description: Input tokens sent to the model.
                    type: integer
                  reused:
                    description: Stored verdicts that were used instead of a request.
                    type: integer
                  unanswered:
                    description: Requests that ended in an error, if any.
                    type: integer
                required:
                - model
                - calls
                - reused
                - promptTokens
                - completionTokens
                type: object
              lastAttemptTime:
                description: When the last attempt began.
                format: date-time
                type: string
              nextRetryTime:
                description: When the next attempt is due.
                format: date-time
                type: string
              observedGeneration:
                default: 0
                description: The generation of the spec that this status describes.
                type: integer
              phase:
                default: Pending
                description: A one-word summary of the conditions.
                enum:
                - Pending
                - Running
                - Retrying
                - Succeeded
                - Failed
                - Suspended
                type: string
              protocols:
                description: Agents and metrics, by protocol.
                items:
                  description: What was found of one protocol.
                  properties:
                    agentsActivated:
                      description: The agents that activated the protocol.
                      items:
                        type: string
                      type: array
                    agentsEnabled:
                      description: The agents for which the protocol was enabled.
                      items:
                        type: string
                      type: array
                    agentsUncertain:
                      description: The agents that may have activated the protocol. A warning gives the
                        reason.
                      items:
                        type: string
                      type: array
                    failed:
                      description: Those that broke.
                      items:
                        description: A metric that has no value.
                        properties:
                          name:
                            description: The name of the metric.
                            type: string
                          reason:
                            description: Why the metric has no value.
                            type: string
                        required:
                        - name
                        - reason
                        type: object
                      type: array
                    metrics:
                      description: The metrics that were scored.
                      items:
                        description: A metric that was scored.
                        properties:
                          name:
                            description: The name of the metric.
                            type: string
                          value:
                            description: Its value.
                            type: number
                        required:
                        - name
                        - value
                        type: object
                      type: array
                    name:
                      description: The name of the protocol.
                      type: string
                    revision:
                      description: The revision of the CognitionProtocol that made this result.
                      type: string
                    skipped:
                      description: The metrics that were skipped.
                      items:
                        description: A metric that has no value.
                        properties:
                          name:
                            description: The name of the metric.
                            type: string
                          reason:
                            description: Why the metric has no value.
                            type: string
                        required:
                        - name
                        - reason
                        type: object
                      type: array
                  required:
                  - name
                  type: object
                type: array
              protocolsActivated:
                description: Protocols that an agent used.
                items:
                  type: string
                type: array
              protocolsEnabled:
                description: Protocols that were enabled for an agent.
                items:
                  type: string
                type: array
              revisions:
                additionalProperties:
                  type: string
                description: The revision of each CognitionProtocol that was looked for, by name.
                type: object
              staleProtocols:
                description: Up to 10 CognitionProtocols whose current revision did not make this status,
                  and may change it. `reanalyzeWindow` updates only the graph; change spec.requestId to
                  update this resource.
                items:
                  type: string
                type: array
              startTime:
                description: When the first attempt began.
                format: date-time
                type: string
              truncated:
                description: True if text or entries were cut to keep the status under 32 KiB.
                type: boolean
              warningCodes:
                description: The stable code of each warning, in the same order.
                items:
                  type: string
                type: array
              warnings:
                description: Limitations of the result, such as prompts that were not recorded.
                items:
                  type: string
                type: array
            type: object
        required:
        - spec
        type: object
    selectableFields:
    - jsonPath: .spec.sessionId
    - jsonPath: .status.phase
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: protocolmonitors.protocols.cognition.io
spec:
  group: protocols.cognition.io
  names:
    kind: ProtocolMonitor
    plural: protocolmonitors
    shortNames:
    - pm
    singular: protocolmonitor
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Passed")].status
      name: Passed
      type: string
    - jsonPath: .status.conditions[?(@.type=="Passed")].reason
      name: Reason
      type: string
    - jsonPath: .status.sessionCount
      name: Sessions
      type: integer
    - jsonPath: .spec.window
      name: Window
      type: string
    - jsonPath: .status.lastEvaluationTime
      name: Evaluated
      type: date
    - jsonPath: .status.staleCount
      name: Stale
      priority: 1
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Passed")].message
      name: Message
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Checks the stored results of recent sessions against objectives, at an interval.
        properties:
          spec:
            description: Which sessions to monitor, and what must hold for them.
            properties:
              compare:
                description: Compares groups of sessions with a baseline, and fails on a `worse` verdict.
                properties:
                  baseline:
                    description: The group to compare with. By default the one named baseline, control,
                      before or old, and otherwise the first.
                    maxLength: 253
                    minLength: 1
                    type: string
                  by:
                    description: The key to group by, as for `compare --by`.
                    maxLength: 253
                    minLength: 1
                    type: string
                  measures:
                    description: The measures to compare; by default all.
                    items:
                      maxLength: 253
                      minLength: 1
                      type: string
                    maxItems: 64
                    type: array
                required:
                - by
                type: object
              interval:
                default: 1m
                description: The duration between two evaluations.
                pattern: ^[1-9][0-9]{0,4}[smhdw]$
                type: string
              minSessions:
                default: 20
                description: The fewest sessions that give a result other than Unknown.
                maximum: 2147483647
                minimum: 1
                type: integer
              objectives:
                description: Bounds on the means of measures.
                items:
                  description: Bounds on the mean of one measure. Both are inclusive.
                  properties:
                    max:
                      description: The highest mean that passes.
                      type: number
                    maxUnknown:
                      default: 0.1
                      description: The objective is Unknown if a larger share of the sessions that it
                        applies to has no value. It is still False if the mean is beyond a bound for all
                        possible unknown values, which cannot be shown for a score.
                      maximum: 1
                      minimum: 0
                      type: number
                    measure:
                      description: A measure of `compare`, such as dollars, score.NAME, PROTOCOL/METRIC
                        or PROTOCOL/RULE.
                      maxLength: 253
                      minLength: 1
                      type: string
                    min:
                      description: The lowest mean that passes.
                      type: number
                  required:
                  - measure
                  type: object
                  x-kubernetes-validations:
                  - message: an objective needs min, max or both
                    rule: has(self.min) || has(self.max)
                  - message: min must not be greater than max
                    rule: '!has(self.min) || !has(self.max) || self.min <= self.max'
                maxItems: 20
                type: array
              selector:
                description: Selects sessions by their labels; by default all.
                properties:
                  matchExpressions:
                    description: Other conditions on labels.
                    items:
                      description: A condition on one label.
                      properties:
                        key:
                          description: The label's key.
                          maxLength: 128
                          minLength: 1
                          type: string
                        operator:
                          description: How the label relates to `values`.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: Required for In and NotIn, and otherwise empty.
                          items:
                            type: string
                          maxItems: 64
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    maxItems: 64
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: Labels that the session must have.
                    type: object
                type: object
              window:
                default: 24h
                description: Only sessions that started within this duration, such as 90m, 24h or 7d.
                pattern: ^[1-9][0-9]{0,4}[smhdw]$
                type: string
            type: object
            x-kubernetes-validations:
            - message: a monitor needs objectives, compare or both
              rule: has(self.compare) || has(self.objectives) && size(self.objectives) > 0
          status:
            default: {}
            description: The result of the last evaluation.
            properties:
              comparison:
                description: The result of `spec.compare`.
                properties:
                  message:
                    description: Why, for people.
                    type: string
                  passed:
                    description: True, False or Unknown.
                    enum:
                    - 'True'
                    - 'False'
                    - Unknown
                    type: string
                  reason:
                    description: A machine-readable reason in CamelCase.
                    type: string
                  regressions:
                    description: The most significant `worse` verdicts.
                    items:
                      description: A measure whose verdict is `worse` in one group.
                      properties:
                        baselineCount:
                          description: The number of values in the baseline.
                          type: integer
                        baselineValue:
                          description: The baseline's mean.
                          type: number
                        count:
                          description: The number of values in the group.
                          type: integer
                        group:
                          description: The name of the group.
                          type: string
                        high:
                          description: The upper end of the difference's 95% interval.
                          type: number
                        low:
                          description: The lower end of the difference's 95% interval.
                          type: number
                        measure:
                          description: The name of the measure.
                          type: string
                        unit:
                          description: The measure's unit.
                          type: string
                        value:
                          description: The group's mean.
                          type: number
                      required:
                      - group
                      - measure
                      - unit
                      - baselineCount
                      - count
                      type: object
                    type: array
                required:
                - passed
                - reason
                - message
                type: object
              conditions:
                description: Passed; and Ready, Reconciling and Stalled, as kstatus reads them.
                items:
                  description: One aspect of the resource's state.
                  properties:
                    lastTransitionTime:
                      description: When the condition's status last changed.
                      format: date-time
                      type: string
                    message:
                      description: Why, for people.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that this condition describes.
                      type: integer
                    reason:
                      description: A machine-readable reason in CamelCase.
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    type:
                      description: The aspect.
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              lastEvaluationTime:
                description: When the last evaluation ended.
                format: date-time
                type: string
              objectives:
                description: The results of `spec.objectives`, in the same order.
                items:
                  description: The result of one objective.
                  properties:
                    count:
                      description: The number of sessions that have a value.
                      type: integer
                    high:
                      description: The upper end of the mean's 95% interval.
                      type: number
                    low:
                      description: The lower end of the mean's 95% interval.
                      type: number
                    max:
                      description: The highest mean that passes.
                      type: number
                    measure:
                      description: The measure, as the spec names it.
                      type: string
                    message:
                      description: Why, for people.
                      type: string
                    min:
                      description: The lowest mean that passes.
                      type: number
                    notApplicableCount:
                      description: The number of sessions that the measure does not apply to.
                      type: integer
                    offendingSessions:
                      description: 'If the mean is beyond a bound: the ids of the newest sessions whose
                        own value is beyond it, newest first.'
                      items:
                        type: string
                      type: array
                    passed:
                      description: True, False or Unknown.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: A machine-readable reason in CamelCase.
                      type: string
                    unit:
                      description: The measure's unit, such as boolean or dollars.
                      type: string
                    unknownCount:
                      description: The number of sessions whose value is unknown.
                      type: integer
                    value:
                      description: The mean of the known values.
                      type: number
                  required:
                  - passed
                  - reason
                  - message
                  - measure
                  type: object
                type: array
              observedGeneration:
                default: 0
                description: The generation of the spec that this status describes.
                type: integer
              sessionCount:
                description: The number of selected sessions in the window, without stale ones.
                type: integer
              staleCount:
                description: The number of sessions that are left out because their result is stale.
                type: integer
              warnings:
                description: Limitations, such as sessions that have no start time.
                items:
                  type: string
                type: array
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/version: 0.3.0
  name: cognition-protocols-operator-protocols
rules:
- apiGroups:
  - protocols.cognition.io
  resources:
  - cognitionprotocols
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - protocols.cognition.io
  resources:
  - cognitionprotocols/status
  verbs:
  - patch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cognition-protocols-editor
  labels:
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/version: 0.3.0
rules:
- apiGroups:
  - protocols.cognition.io
  resources:
  - protocolanalyses
  - protocolmonitors
  - cognitionprotocols
  verbs:
  - get
  - list
  - watch
  - create
  - update
  - patch
  - delete
  - deletecollection
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cognition-protocols-viewer
  labels:
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/version: 0.3.0
rules:
- apiGroups:
  - protocols.cognition.io
  resources:
  - protocolanalyses
  - protocolmonitors
  - cognitionprotocols
  verbs:
  - get
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/version: 0.3.0
  name: cognition-protocols-operator-protocols
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: cognition-protocols-operator-protocols
subjects:
- kind: ServiceAccount
  name: cognition-protocols-operator
  namespace: cognition-protocols
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/version: 0.3.0
  name: cognition-protocols-operator-analyses
  namespace: cognition-protocols
rules:
- apiGroups:
  - protocols.cognition.io
  resources:
  - protocolanalyses
  verbs:
  - get
  - list
  - watch
  - delete
- apiGroups:
  - protocols.cognition.io
  resources:
  - protocolanalyses/status
  verbs:
  - patch
- apiGroups:
  - protocols.cognition.io
  resources:
  - protocolmonitors
  verbs:
  - list
  - watch
- apiGroups:
  - protocols.cognition.io
  resources:
  - protocolmonitors/status
  verbs:
  - patch
- apiGroups:
  - ''
  resources:
  - events
  verbs:
  - create
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/version: 0.3.0
  name: cognition-protocols-operator-leases
  namespace: cognition-protocols
rules:
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - create
  - get
  - update
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/version: 0.3.0
  name: cognition-protocols-bridge-analyses
  namespace: cognition-protocols
rules:
- apiGroups:
  - protocols.cognition.io
  resources:
  - protocolanalyses
  verbs:
  - create
  - get
  - list
  - watch
  - patch
  - delete
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/version: 0.3.0
  name: cognition-protocols-intake-analyses
  namespace: cognition-protocols
rules:
- apiGroups:
  - protocols.cognition.io
  resources:
  - protocolanalyses
  verbs:
  - create
  - get
  - list
  - watch
  - patch
  - delete
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/version: 0.3.0
  name: cognition-protocols-serve-analyses
  namespace: cognition-protocols
rules:
- apiGroups:
  - protocols.cognition.io
  resources:
  - protocolanalyses
  verbs:
  - create
  - get
  - list
  - watch
  - patch
  - delete
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/version: 0.3.0
  name: cognition-protocols-operator-analyses
  namespace: cognition-protocols
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: cognition-protocols-operator-analyses
subjects:
- kind: ServiceAccount
  name: cognition-protocols-operator
  namespace: cognition-protocols
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/version: 0.3.0
  name: cognition-protocols-operator-leases
  namespace: cognition-protocols
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: cognition-protocols-operator-leases
subjects:
- kind: ServiceAccount
  name: cognition-protocols-operator
  namespace: cognition-protocols
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/version: 0.3.0
  name: cognition-protocols-bridge-analyses
  namespace: cognition-protocols
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: cognition-protocols-bridge-analyses
subjects:
- kind: ServiceAccount
  name: cognition-protocols-bridge
  namespace: cognition-protocols
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/version: 0.3.0
  name: cognition-protocols-intake-analyses
  namespace: cognition-protocols
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: cognition-protocols-intake-analyses
subjects:
- kind: ServiceAccount
  name: cognition-protocols-intake
  namespace: cognition-protocols
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/version: 0.3.0
  name: cognition-protocols-serve-analyses
  namespace: cognition-protocols
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: cognition-protocols-serve-analyses
subjects:
- kind: ServiceAccount
  name: cognition-protocols-serve
  namespace: cognition-protocols
---
apiVersion: v1
kind: Service
metadata:
  name: cognition-protocols-intake
  namespace: cognition-protocols
  labels:
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/version: 0.3.0
spec:
  selector:
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/component: intake
  ports:
  - name: otlp-http
    port: 4318
    targetPort: otlp-http
  - name: otlp-grpc
    port: 4317
    targetPort: otlp-grpc
    appProtocol: grpc
---
apiVersion: v1
kind: Service
metadata:
  name: cognition-protocols-metrics
  namespace: cognition-protocols
  labels:
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/version: 0.3.0
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/instance: cognition-protocols
  ports:
  - name: metrics
    port: 8080
    targetPort: metrics
---
apiVersion: v1
kind: Service
metadata:
  name: cognition-protocols-serve
  namespace: cognition-protocols
  labels:
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/version: 0.3.0
spec:
  selector:
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/component: serve
  ports:
  - name: http
    port: 8484
    targetPort: http
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cognition-protocols-bridge
  namespace: cognition-protocols
  labels:
    app.kubernetes.io/component: bridge
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/version: 0.3.0
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/component: bridge
      app.kubernetes.io/instance: cognition-protocols
      app.kubernetes.io/name: cognition-protocols
  template:
    metadata:
      labels:
        app.kubernetes.io/component: bridge
        app.kubernetes.io/instance: cognition-protocols
        app.kubernetes.io/name: cognition-protocols
        app.kubernetes.io/version: 0.3.0
    spec:
      serviceAccountName: cognition-protocols-bridge
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: bridge
        image: cognition-protocols:0.3.0
        imagePullPolicy: IfNotPresent
        args:
        - bridge
        - --namespace=cognition-protocols
        env:
        - name: COGNITION_PROTOCOLS_INPUT_QUEUE
          value: new_session_to_cognition_protocols
        - name: COGNITION_PROTOCOLS_LOG_LEVEL
          value: INFO
        - name: COGNITION_PROTOCOLS_MONITORING_ADDRESS
          value: '[::]:8080'
        - name: RABBITMQ_HOST
          value: rabbitmq
        - name: RABBITMQ_PASSWORD
          valueFrom:
            secretKeyRef:
              key: password
              name: cognition-protocols-rabbitmq
        - name: RABBITMQ_PORT
          value: '5672'
        - name: RABBITMQ_USER
          valueFrom:
            secretKeyRef:
              key: username
              name: cognition-protocols-rabbitmq
        - name: RABBITMQ_VHOST
          value: /
        ports:
        - name: metrics
          containerPort: 8080
        startupProbe:
          httpGet:
            path: /healthz
            port: metrics
          periodSeconds: 2
          timeoutSeconds: 5
          failureThreshold: 90
        livenessProbe:
          httpGet:
            path: /healthz
            port: metrics
          periodSeconds: 15
          timeoutSeconds: 10
          failureThreshold: 6
        readinessProbe:
          httpGet:
            path: /readyz
            port: metrics
          periodSeconds: 10
          timeoutSeconds: 10
        resources:
          limits:
            memory: 1Gi
          requests:
            cpu: 100m
            memory: 256Mi
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - name: tmp
          mountPath: /tmp
      volumes:
      - name: tmp
        emptyDir:
          sizeLimit: 64Mi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cognition-protocols-intake
  namespace: cognition-protocols
  labels:
    app.kubernetes.io/component: intake
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/version: 0.3.0
spec:
  replicas: 1
  strategy:
    type: RollingUpdate
  selector:
    matchLabels:
      app.kubernetes.io/component: intake
      app.kubernetes.io/instance: cognition-protocols
      app.kubernetes.io/name: cognition-protocols
  template:
    metadata:
      labels:
        app.kubernetes.io/component: intake
        app.kubernetes.io/instance: cognition-protocols
        app.kubernetes.io/name: cognition-protocols
        app.kubernetes.io/version: 0.3.0
    spec:
      serviceAccountName: cognition-protocols-intake
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: intake
        image: cognition-protocols:0.3.0
        imagePullPolicy: IfNotPresent
        args:
        - intake
        - '--host=::'
        - --namespace=cognition-protocols
        env:
        - name: COGNITION_PROTOCOLS_INTAKE_TOKEN_FILE
          value: /etc/intake-token/token
        - name: COGNITION_PROTOCOLS_KEEP_DAYS
          value: '30'
        - name: COGNITION_PROTOCOLS_LOG_LEVEL
          value: INFO
        - name: COGNITION_PROTOCOLS_MONITORING_ADDRESS
          value: '[::]:8080'
        - name: COGNITION_PROTOCOLS_QUIET_SECONDS
          value: '30'
        - name: NEO4J_AUTH
          valueFrom:
            secretKeyRef:
              key: NEO4J_AUTH
              name: cognition-protocols-neo4j
        - name: NEO4J_DATABASE
          value: neo4j
        - name: NEO4J_URI
          value: bolt://neo4j:7687
        ports:
        - name: metrics
          containerPort: 8080
        - name: otlp-grpc
          containerPort: 4317
        - name: otlp-http
          containerPort: 4318
        startupProbe:
          httpGet:
            path: /healthz
            port: metrics
          periodSeconds: 2
          timeoutSeconds: 5
          failureThreshold: 90
        livenessProbe:
          httpGet:
            path: /healthz
            port: metrics
          periodSeconds: 15
          timeoutSeconds: 10
          failureThreshold: 6
        readinessProbe:
          httpGet:
            path: /readyz
            port: metrics
          periodSeconds: 10
          timeoutSeconds: 10
        resources:
          limits:
            memory: 2Gi
          requests:
            cpu: 250m
            memory: 384Mi
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - name: tmp
          mountPath: /tmp
        - name: intake-token
          mountPath: /etc/intake-token
          readOnly: true
      volumes:
      - name: tmp
        emptyDir:
          sizeLimit: 64Mi
      - name: intake-token
        secret:
          optional: true
          secretName: cognition-protocols-intake
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cognition-protocols-operator-0
  namespace: cognition-protocols
  labels:
    app.kubernetes.io/component: operator
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/version: 0.3.0
    protocols.cognition.io/shard: '0'
spec:
  replicas: 1
  strategy:
    type: RollingUpdate
  selector:
    matchLabels:
      app.kubernetes.io/component: operator
      app.kubernetes.io/instance: cognition-protocols
      app.kubernetes.io/name: cognition-protocols
      protocols.cognition.io/shard: '0'
  template:
    metadata:
      labels:
        app.kubernetes.io/component: operator
        app.kubernetes.io/instance: cognition-protocols
        app.kubernetes.io/name: cognition-protocols
        app.kubernetes.io/version: 0.3.0
        protocols.cognition.io/shard: '0'
    spec:
      serviceAccountName: cognition-protocols-operator
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: operator
        image: cognition-protocols:0.3.0
        imagePullPolicy: IfNotPresent
        args:
        - operator
        - --namespace=cognition-protocols
        - --lease-namespace=cognition-protocols
        - --lease-name=cognition-protocols-operator
        - --shards=1
        - --shard=0
        env:
        - name: COGNITION_PROTOCOLS_LOG_LEVEL
          value: INFO
        - name: COGNITION_PROTOCOLS_MONITORING_ADDRESS
          value: '[::]:8080'
        - name: LLM_PROVIDER
          value: openai
        - name: NEO4J_AUTH
          valueFrom:
            secretKeyRef:
              key: NEO4J_AUTH
              name: cognition-protocols-neo4j
        - name: NEO4J_DATABASE
          value: neo4j
        - name: NEO4J_URI
          value: bolt://neo4j:7687
        ports:
        - name: metrics
          containerPort: 8080
        startupProbe:
          httpGet:
            path: /healthz
            port: metrics
          periodSeconds: 2
          timeoutSeconds: 5
          failureThreshold: 90
        livenessProbe:
          httpGet:
            path: /healthz
            port: metrics
          periodSeconds: 15
          timeoutSeconds: 10
          failureThreshold: 6
        readinessProbe:
          httpGet:
            path: /readyz
            port: metrics
          periodSeconds: 10
          timeoutSeconds: 10
        resources:
          limits:
            memory: 2Gi
          requests:
            cpu: 250m
            memory: 512Mi
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - name: tmp
          mountPath: /tmp
      volumes:
      - name: tmp
        emptyDir:
          sizeLimit: 64Mi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cognition-protocols-serve
  namespace: cognition-protocols
  labels:
    app.kubernetes.io/component: serve
    app.kubernetes.io/instance: cognition-protocols
    app.kubernetes.io/name: cognition-protocols
    app.kubernetes.io/version: 0.3.0
spec:
  replicas: 1
  strategy:
    type: RollingUpdate
  selector:
    matchLabels:
      app.kubernetes.io/component: serve
      app.kubernetes.io/instance: cognition-protocols
      app.kubernetes.io/name: cognition-protocols
  template:
    metadata:
      labels:
        app.kubernetes.io/component: serve
        app.kubernetes.io/instance: cognition-protocols
        app.kubernetes.io/name: cognition-protocols
        app.kubernetes.io/version: 0.3.0
    spec:
      serviceAccountName: cognition-protocols-serve
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: serve
        image: cognition-protocols:0.3.0
        imagePullPolicy: IfNotPresent
        args:
        - serve
        - '--host=::'
        - --namespace=cognition-protocols
        env:
        - name: COGNITION_PROTOCOLS_LOG_LEVEL
          value: INFO
        - name: COGNITION_PROTOCOLS_MONITORING_ADDRESS
          value: '[::]:8080'
        - name: COGNITION_PROTOCOLS_SERVE_TOKEN_FILE
          value: /etc/serve-token/token
        - name: NEO4J_AUTH
          valueFrom:
            secretKeyRef:
              key: NEO4J_AUTH
              name: cognition-protocols-neo4j
        - name: NEO4J_DATABASE
          value: neo4j
        - name: NEO4J_URI
          value: bolt://neo4j:7687
        ports:
        - name: metrics
          containerPort: 8080
        - name: http
          containerPort: 8484
        startupProbe:
          httpGet:
            path: /healthz
            port: metrics
          periodSeconds: 2
          timeoutSeconds: 5
          failureThreshold: 90
        livenessProbe:
          httpGet:
            path: /healthz
            port: metrics
          periodSeconds: 15
          timeoutSeconds: 10
          failureThreshold: 6
        readinessProbe:
          httpGet:
            path: /readyz
            port: metrics
          periodSeconds: 10
          timeoutSeconds: 10
        resources:
          limits:
            memory: 2Gi
          requests:
            cpu: 100m
            memory: 384Mi
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - name: tmp
          mountPath: /tmp
        - name: serve-token
          mountPath: /etc/serve-token
          readOnly: true
      volumes:
      - name: tmp
        emptyDir:
          sizeLimit: 64Mi
      - name: serve-token
        secret:
          optional: true
          secretName: cognition-protocols-serve
