"""Renders skill totals as a table, JSON or CSV."""

from collections.abc import Iterator
from typing import TextIO

from cognition_protocols.base.formatting import pluralize
from cognition_protocols.report.layout import Layout
from cognition_protocols.report.serialization import write_csv_row
from cognition_protocols.results.skills import SkillsReport, SkillTotals

_HEADINGS = ("SKILL", "LISTED", "USED", "FAILED", "LISTING TOKENS", "LAST USED", "USED BY")
_MAX_LISTED_AGENTS = 4


def write_json(report: SkillsReport, stream: TextIO) -> None:
    print(report.model_dump_json(indent=2, ensure_ascii=True), file=stream)


def write_csv(report: SkillsReport, stream: TextIO) -> None:
    write_csv_row((field.alias for field in SkillTotals.model_fields.values()), stream)
    for skill in report.skills:
        write_csv_row(skill.model_dump(mode="json").values(), stream)


def write_table(report: SkillsReport, stream: TextIO) -> None:
    layout = Layout(stream)
    if report.skills:
        rows = map(format_skill_cells, report.skills)
        layout.add_table(rows, _HEADINGS, right_aligned=range(1, 5))
        layout.add_text()
    layout.add_text(format_skills_summary(report))
    for warning in report.warnings:
        layout.add_text(f"Warning: {warning}", "yellow")
    layout.write_lines()


def format_skill_cells(skill: SkillTotals) -> Iterator[str]:
    yield skill.name
    yield _format_lower_bound(skill.sessions_listed, skill.sessions_listing_unknown)
    yield _format_lower_bound(skill.sessions_used, skill.sessions_use_unknown)
    yield f"{skill.sessions_failed:,}"
    yield _format_lower_bound(skill.listing_tokens, skill.sessions_listing_unknown)
    if skill.last_used:
        yield f"{skill.last_used:%Y-%m-%d}"
    elif skill.sessions_used:
        yield "unknown"
    else:
        yield "not seen" if skill.sessions_use_unknown else "never"
    omitted_count = len(skill.agents_used) - _MAX_LISTED_AGENTS
    yield ", ".join(skill.agents_used[:_MAX_LISTED_AGENTS]) + (
        f" and {omitted_count} more" if omitted_count > 0 else ""
    )


def _format_lower_bound(count: int | None, unknown_count: int) -> str:
    return "unknown" if count is None else f"{count:,}{'+' if unknown_count else ''}"


def format_skills_summary(report: SkillsReport) -> str:
    sessions = pluralize(report.sessions, "session")
    if not report.skills:
        return f"No skill was seen in {sessions}."
    text = f"{pluralize(len(report.skills), 'skill')} in {sessions}."
    unused = [
        skill for skill in report.skills if skill.sessions_listed and skill.sessions_used == 0
    ]
    if unused:
        status = (
            "not seen in use"
            if any(skill.sessions_use_unknown for skill in unused)
            else "never used"
        )
        text += f" Listed and {status}: {len(unused):,}"
        tokens = sum(skill.listing_tokens or 0 for skill in unused)
        text += f", at about {tokens:,} input tokens." if tokens else "."
    if any(
        cell.endswith("+")
        for skill in report.skills
        for cell in list(format_skill_cells(skill))[1:5]
    ):
        text += " A + means at least: some sessions do not tell."
    return text
