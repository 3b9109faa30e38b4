"""Readers for the conversation histories that command-line harnesses store.

One module per harness converts its records to entries, and `reader` builds the session.
"""

from cognition_protocols.traces.history.atif import Atif
from cognition_protocols.traces.history.claude_code import ClaudeCode
from cognition_protocols.traces.history.codex import Codex
from cognition_protocols.traces.history.copilot import CopilotCli
from cognition_protocols.traces.history.gemini import GeminiCli, QwenCode
from cognition_protocols.traces.history.opencode import Opencode
from cognition_protocols.traces.history.pi import Pi

# QwenCode comes first, because its lines also have the keys that identify Claude Code's.
HISTORIES = (QwenCode, ClaudeCode, Codex, GeminiCli, Opencode, CopilotCli, Pi, Atif)
