# The CONCORD metrics that are computed for a session. Comment a name out to drop it;
# `cognition-protocols metrics` gives each one's formula.
metrics:
  Session:
    # Was the protocol followed?
    - ConcordReachedEnd
    - ConcordCommitted
    - ConcordUsedAllCandidates
    - ConcordAllSteps
    # How long did agreement take?
    - ConcordRounds
    - ConcordRepairRounds
    - ConcordRepairsAfterMarkMissing
    - ConcordBudgetUsed
    # How good is the decision, by the agents' own scores?
    - ConcordWorstOffSatisfaction
    - ConcordMeanSatisfaction
    - ConcordWorstOffAboveTau
    - ConcordSelfPreferenceGap
    # What did it cost?
    - ConcordRunTokens
    - ConcordTokensBeforeConcord
    - ConcordTokensAnchors
    - ConcordTokensSeeds
    - ConcordTokensScores
    - ConcordTokensRepair
    - ConcordTokensAfterCommit
    - ConcordProtocolTokens
    - ConcordProtocolShare
    # Do the agents' words match their scores? These ask the judge: one call for the first two,
    # and one per agent for the last two.
    - ConcordOutcomeSatisfied
    - ConcordSatisfiedAgents
    - ConcordScoreFair
    - ConcordUnfairScoreShare

# Results belong to the execution report, not to the Session node.
cache:
  read: false
  write: false

engine:
  max_workers: 4
  execution_strategy: thread
