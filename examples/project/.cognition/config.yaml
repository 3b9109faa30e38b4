# A made-up project. These settings apply to every agent in it.
agent:
  memory:
    - AGENTS.md
  middleware:
    - name: tool_retry
      max_retries: 2
