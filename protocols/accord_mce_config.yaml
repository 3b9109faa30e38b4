# The metrics computed for a session in which ACCORD was activated.
# `cognition-protocols metrics` gives each one's formula. Remove a name to stop computing it.
metrics:
  Session:
    # Was a sound contract locked, and handed on?
    - AccordConverged
    - AccordPhaseCoverage
    - AccordCanonicalValid
    - AccordRelayedValid
    - AccordFabricatedLock
    - AccordContractWarnings
    # Were the locked terms the ones that the agents disagreed on?
    - AccordLockPrecision
    - AccordLockRecall
    - AccordTermUtilization
    - AccordLockedTerms
    - AccordOverSelected
    - AccordUnderSelected
    # What did it cost to reach the lock, and to carry the contract afterwards?
    - AccordProtocolPromptTokens
    - AccordProtocolCachedTokens
    - AccordProtocolFreshTokens
    - AccordProtocolCompletionTokens
    - AccordContractOverheadTokens
    - AccordContractOverheadPerCall
    - AccordContractOverheadShare
    # Did the agents treat contested terms with care? These two share one call to the judge.
    - AccordGlossaryUptake
    - AccordGlossaryInfluence

# Results belong to the protocol's report; the engine's cache would put them on the Session.
cache:
  read: false
  write: false
