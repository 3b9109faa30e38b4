"""The detector and evaluator of CONCORD."""

from cognition_protocols.detection import SkillProtocolDetector
from cognition_protocols.protocols.builtin import find_builtin_configs
from cognition_protocols.protocols.concord import CONFIG, PREFIXES
from cognition_protocols_worker.evaluators import McEvaluator

NAME = "concord"
SKILL_PREFIX = "l9-concord-"
CONFIG_RESOURCE = CONFIG.name


def detector() -> SkillProtocolDetector:
    return SkillProtocolDetector(NAME, *PREFIXES)


def evaluator() -> McEvaluator:
    return McEvaluator(NAME, find_builtin_configs()[NAME])
