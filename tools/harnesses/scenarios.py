"""What the user asks and what the scripted model does, for any harness."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from tools.harnesses.harness import Harness, Step

SKILLS = Path(__file__).with_name("skills")
PROTOCOL = "concord-initiator"
UNRELATED = "release-notes"
MISSING = "accord-initiator"

PROMPT = "Pick a day for the release."
FOLLOW_UP = "Now write its notes."
TASK = "Hold a vote on the day."
ANSWER = "Tuesday it is."
REPORT = "Tuesday won."
NOTES = "The notes are done."
NAMES = ("listed", "used", "failed-load", "subagent", "resumed")


@dataclass(frozen=True)
class Scenario:
    lead: list[Step]
    helper: list[Step] = field(default_factory=list)
    prompts: tuple[str, ...] = (PROMPT,)


def build_scenario(harness: Harness, name: str) -> Scenario:
    def load(skill):
        return [replace(call, skill=skill) for call in harness.load(skill)]

    listing_calls, run = harness.listing_calls, harness.run_script
    script = [run(PROTOCOL, "scripts/tally.sh", "tuesday tuesday")] if run else []
    after_failure = [] if harness.failed_load_is_fatal else [ANSWER]
    return {
        "listed": Scenario([*listing_calls, ANSWER]),
        "used": Scenario([*listing_calls, *load(PROTOCOL), *script, ANSWER]),
        "failed-load": Scenario([*listing_calls, load(MISSING)[0], *after_failure]),
        "subagent": Scenario(
            [*listing_calls, *harness.delegate(TASK), ANSWER],
            helper=[*listing_calls, *load(PROTOCOL), harness.report(REPORT)],
        ),
        "resumed": Scenario(
            [*listing_calls, *load(PROTOCOL), ANSWER, *load(UNRELATED), NOTES],
            prompts=(PROMPT, FOLLOW_UP),
        ),
    }[name]


def read_skill_texts() -> dict[str, tuple[str, str]]:
    """Each skill's description and instructions."""
    texts = {}
    for path in sorted(SKILLS.glob("*/SKILL.md")):
        _, head, body = path.read_text().split("---\n")
        texts[path.parent.name] = (head.partition("description:")[2].strip(), body.strip())
    return texts


def list_scenario_texts() -> list[str]:
    """Return the texts that come from the scenarios rather than from the harness."""
    messages = [PROMPT, FOLLOW_UP, TASK, ANSWER, REPORT, NOTES, "You plan releases."]
    skills = [text for name, texts in read_skill_texts().items() for text in (name, *texts)]
    return [*messages, MISSING, *skills]
