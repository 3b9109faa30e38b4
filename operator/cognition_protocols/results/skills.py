"""Each skill's totals over many sessions, computed one session at a time."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime

from pydantic import Field

from cognition_protocols.base.codes import CodedWarning, WarningCode, WarningText, has_code
from cognition_protocols.base.formatting import pluralize
from cognition_protocols.base.records import Record, RecordWithWarnings
from cognition_protocols.results.model import SessionResult, SkillResult

_MAX_TOOLS = 10


class SkillTotals(Record):
    """The totals of one skill. A count is null if no session records the data for it."""

    name: str
    sessions_listed: int | None = 0
    sessions_used: int | None = 0
    sessions_failed: int = 0
    #: The sessions in which listing or use is unknown. The counts above exclude them.
    sessions_listing_unknown: int = 0
    sessions_use_unknown: int = 0
    agents_listed: list[str] = Field(default_factory=list)
    agents_used: list[str] = Field(default_factory=list)
    agents_failed: list[str] = Field(default_factory=list)
    last_used: datetime | None = None
    listing_tokens: int | None = None
    plugin: str | None = None


class SkillsReport(RecordWithWarnings):
    """The schema of ``skills --format json``, so keys are only ever added."""

    #: Sorted by number of uses, then by descending listing tokens.
    skills: list[SkillTotals]
    sessions: int
    warnings: list[WarningText]


class _SkillCounts:
    def __init__(self) -> None:
        self.listed = self.used = self.not_used = self.uncertain = self.failed = 0
        #: The sessions that record a listing, but not that of the agent which called the skill.
        self.partial_listings = 0
        #: This skill's correction to the number of sessions whose use of skills is unknown.
        self.use_unknown = 0
        self.agents_listed: set[str] = set()
        self.agents_used: set[str] = set()
        self.agents_failed: set[str] = set()
        self.last_used: datetime | None = None
        self.tokens: int | None = None

    def add(self, skill: SkillResult, *, listing_seen: bool, use_seen: bool) -> None:
        self.listed += skill.listed is True
        self.partial_listings += listing_seen and skill.listed is None
        self.used += skill.used is True
        self.not_used += skill.used is False
        self.uncertain += skill.used is None
        self.use_unknown += (skill.used is None) - (not use_seen)
        self.failed += bool(skill.agents_failed)
        self.agents_listed.update(skill.agents_listed)
        self.agents_used.update(skill.agents_used)
        self.agents_failed.update(skill.agents_failed)
        self.last_used = max(filter(None, (self.last_used, skill.last_used)), default=None)
        if skill.listing_tokens is not None:
            self.tokens = (self.tokens or 0) + skill.listing_tokens

    def to_totals(self, name: str, plugin: str, sessions: Counter[str]) -> SkillTotals:
        unknown = sessions["without_skills"] + sessions["listing_unknown"] + self.partial_listings
        return SkillTotals(
            name=name,
            plugin=plugin or None,
            sessions_listed=self.listed if unknown < sessions["total"] else None,
            sessions_used=self.used if self.used or self.not_used else None,
            sessions_failed=self.failed,
            sessions_listing_unknown=unknown,
            sessions_use_unknown=sessions["without_skills"]
            + sessions["use_unknown"]
            + self.use_unknown,
            agents_listed=sorted(self.agents_listed),
            agents_used=sorted(self.agents_used),
            agents_failed=sorted(self.agents_failed),
            last_used=self.last_used,
            listing_tokens=self.tokens if self.listed or unknown else 0,
        )


class SkillsCounter:
    def __init__(self) -> None:
        self._counts: dict[str, _SkillCounts] = {}
        self._sessions: Counter[str] = Counter()
        self._tools: Counter[str] = Counter()

    def add(self, results: Iterable[SessionResult]) -> None:
        sessions = self._sessions
        for result in results:
            sessions["total"] += 1
            if result.skills is None:
                sessions["without_skills"] += 1
                continue
            listing_seen, use_seen = bool(result.listing_seen), bool(result.use_seen)
            sessions["listing_unknown"] += not listing_seen
            if has_code(result.warnings, "ListingUnknown"):
                # That explains what is unknown, so the other warnings omit this session.
                sessions["layout_unknown"] += 1
            else:
                sessions["prompt_missing"] += not listing_seen
                sessions["arguments_missing"] += not use_seen
            sessions["use_unknown"] += not use_seen
            self._tools.update({tool for skill in result.skills for tool in skill.unknown_tools})
            for skill in result.skills:
                counts = self._counts.setdefault(skill.name, _SkillCounts())
                counts.add(skill, listing_seen=listing_seen, use_seen=use_seen)

    def build_report(self) -> SkillsReport:
        name_counts = Counter(name.rpartition(":")[2] for name in self._counts)
        rows = []
        for qualified_name, counts in self._counts.items():
            plugin, _, name = qualified_name.rpartition(":")
            shown_name = name if name_counts[name] == 1 else qualified_name
            rows.append((counts.to_totals(shown_name, plugin, self._sessions), counts))
        return SkillsReport(
            skills=[skill for skill, _ in sorted(rows, key=lambda row: _get_sort_key(*row))],
            sessions=self._sessions["total"],
            warnings=_build_warnings(self._sessions, self._tools),
        )


def aggregate_skills(results: Iterable[SessionResult]) -> SkillsReport:
    counter = SkillsCounter()
    counter.add(results)
    return counter.build_report()


def _get_sort_key(skill: SkillTotals, counts: _SkillCounts) -> tuple[int, bool, int, str]:
    return counts.used, bool(counts.uncertain), -(skill.listing_tokens or 0), skill.name


def _build_warnings(sessions: Counter[str], tools: Counter[str]) -> list[str]:
    messages: list[tuple[int, WarningCode, str]] = [
        (
            sessions["without_skills"],
            "SkillsUnknown",
            "the stored report does not hold skills; `backfill --all` adds them",
        ),
        (
            sessions["layout_unknown"],
            "ListingUnknown",
            "skills appear to be listed in an unknown layout, so listed and unused skills are "
            "unknown; declare the listing in a harness file",
        ),
        (
            sessions["prompt_missing"],
            "SystemPromptMissing",
            "no listing or whole system prompt was recorded, so listed skills cannot be seen",
        ),
        (
            sessions["arguments_missing"],
            "ToolArgumentsMissing",
            "tool calls or their arguments were not recorded, so uses may be missed",
        ),
    ]
    messages += [
        (
            count,
            "UseUncertain",
            f"the unknown tool {tool[:200]!r} was called with a skill's name, so the skill may "
            "have been used; declare the tool in a harness file",
        )
        for tool, count in sorted(tools.items(), key=lambda item: (-item[1], item[0]))[:_MAX_TOOLS]
    ]
    return [
        CodedWarning(code, f"in {pluralize(count, 'session')}, {text}")
        for count, code, text in messages
        if count
    ]
