"""The detector and evaluator of ACCORD."""

from cognition_protocols.detection import SkillProtocolDetector
from cognition_protocols.protocols.accord import CONFIG, PREFIXES
from cognition_protocols.protocols.builtin import find_builtin_configs
from cognition_protocols_worker.evaluators import McEvaluator

NAME = "accord"
SKILL_PREFIX = "l9-accord-"
CONFIG_RESOURCE = CONFIG.name


def detector() -> SkillProtocolDetector:
    return SkillProtocolDetector(NAME, *PREFIXES)


def evaluator() -> McEvaluator:
    return McEvaluator(NAME, find_builtin_configs()[NAME])
