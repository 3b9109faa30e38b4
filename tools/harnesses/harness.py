"""What the recorder and the docs need to know about a harness."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tools.harnesses.model.exchange import Call, Request

# Every run has its own namespaces, so these paths and ports are free and the same on any machine.
ROOT = "/mnt"
HOME = f"{ROOT}/home"
PROJECT = f"{ROOT}/project"
MODEL_PORT = 8000
MODEL_URL = f"http://127.0.0.1:{MODEL_PORT}"
OTLP_PORT = 4318
OTLP_URL = f"http://127.0.0.1:{OTLP_PORT}"
KEY = "scripted-key"

Step = Call | str | Callable[[Request], Call | str]
"""A tool call or an answer, or a function that computes either from the request."""


@dataclass(frozen=True)
class Settings:
    variables: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    """Text by path, from the project or from ``~``. Settings that share a file are joined."""


@dataclass(frozen=True, kw_only=True)
class Harness:
    name: str
    title: str
    variant_of: str = ""
    """The title of the harness whose recipe also serves this one."""
    installer: str
    """``npm`` or ``pip``."""
    python: str = ""
    """The interpreter command for ``pip``, if the harness does not support the recorder's."""
    packages: tuple[str, ...]
    """The harness comes first."""
    skills: str
    """Where the project keeps its skills."""
    command: tuple[str, ...]
    """Runs one turn, given the prompt as one more argument."""
    resume: tuple[str, ...] = ()
    """The command that continues the last conversation, if it differs from ``command``."""
    tracing: Settings
    """The telemetry settings, which users also set. The docs show them."""
    scripting: Settings
    """Settings for the recorder only: the model's address, permissions, the subagent."""

    listing_calls: tuple[Call, ...] = ()
    """The calls that an agent makes to see the listing, where the prompt has none."""
    load: Callable[[str], list[Call]]
    """Returns the calls that load the named skill."""
    failed_load_is_fatal: bool = False
    """Whether a failed skill load ends the run, with no further call to the model."""
    run_script: Callable[[str, str, str], Call] | None = None
    """Returns the call that runs a script, given the skill, the relative path and the arguments."""
    delegate: Callable[[str], list[Step]]
    """Returns the lead's steps that delegate a task to a subagent and wait for the result."""
    report: Callable[[str], Step] = lambda answer: answer
    """Returns the step by which a subagent reports its answer."""
    answer_side_call: Callable[[Request], tuple[str, str] | None] = lambda request: None
    """Returns the purpose and a valid answer for a side call, or None for an agent's turn."""

    history_directory: str = ""
    history: tuple[str, ...] = ()
    """Glob patterns of the conversation files in ``history_directory``."""
    export: str = ""
    """A shell command that writes the harness's own export to ``history_directory``."""
    preserved_patterns: tuple[str, ...] = ()
    """Patterns of vendor text that detection needs, and that redaction therefore preserves."""
    id_patterns: tuple[str, ...] = ()
    """Patterns that find random ids and names, other than UUIDs and long hexadecimal ones."""
    keep_span: Callable[[dict], bool] = lambda span: True
    """Returns whether to keep a span. The ancestors of a kept span are also kept."""
    prerequisites: str = ""
    """What a user should know before following the recipe."""
    caveats: str = ""
    """What could not be recorded, for the docs' table."""
