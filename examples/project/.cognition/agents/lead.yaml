name: lead
mode: primary
description: Leads the response to an incident
system_prompt: |
  You lead the response. Ask the specialists before you decide.
a2a:
  exposed: true
mcp:
  servers:
    tickets:
      url: https://tickets.example.com/mcp
skills:
  - name: accord-initiator
    content: |
      ---
      name: accord-initiator
      description: Agree on terms before the work starts
      ---
      Run scripts/accord_initiator.py and pass on what it prints.
  - name: concord-initiator
    content: |
      ---
      name: concord-initiator
      description: Agree on one of several options
      ---
      Run scripts/concord_initiator.py and pass on what it prints.
