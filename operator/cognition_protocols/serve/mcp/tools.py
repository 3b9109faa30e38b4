"""The MCP tools. Models read their docstrings and argument descriptions."""

from operator import attrgetter
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from cognition_protocols.base.errors import InputError
from cognition_protocols.queries.repository import ContentWithheld, ResultRepository
from cognition_protocols.queries.source import ComparisonQuery
from cognition_protocols.queries.timelines import TimelineCache
from cognition_protocols.results.comparison.model import DEFAULT_MIN_EFFECT, MIN_EFFECT_HELP
from cognition_protocols.results.filters import parse_selection
from cognition_protocols.results.model import SessionResult
from cognition_protocols.results.timeline import DEFAULT_TEXT_LIMIT, Timeline
from cognition_protocols.runtime.threads import run_in_thread
from cognition_protocols.serve.mcp import responses
from cognition_protocols.serve.mcp.responses import count_fitting_items, paginate_response
from cognition_protocols.session.context import MAX_SESSION_ID

# Models often pass one string where a list is expected.
_Names = Annotated[
    tuple[str, ...],
    Field(max_length=100),
    BeforeValidator(lambda names: [names] if isinstance(names, str) else names),
]
_LowerIsBetter = Annotated[_Names, Field(description="The scores for which lower is better.")]
Protocols = Annotated[
    _Names, Field(description="Only sessions that had any of these protocols, such as concord.")
]
Agents = Annotated[
    _Names, Field(description="Only sessions that any of these agents took part in.")
]
Where = Annotated[_Names, Field(description="Only sessions with these labels, each as KEY=VALUE.")]
Since = Annotated[
    str | None, Field(description="Earliest start time: an ISO date or time, or an age like 7d.")
]
Until = Annotated[str | None, Field(description="Started before this time. Same format as since.")]
SessionId = Annotated[
    str, Field(min_length=1, max_length=MAX_SESSION_ID, description="An id from list_sessions.")
]
Cursor = Annotated[str | None, Field(description="The nextCursor of the previous page.")]
Limit = Annotated[int, Field(ge=1, le=100, description="Maximum items. Fewer if they are large.")]
Part = Literal["metrics", "rules", "evidence", "skills", "details"]


class Tools:
    def __init__(self, repository: ResultRepository, timelines: TimelineCache) -> None:
        self._repository, self._timelines = repository, timelines

    async def list_sessions(
        self,
        protocol: Protocols = (),
        agent: Agents = (),
        since: Since = None,
        until: Until = None,
        where: Where = (),
        cursor: Cursor = None,
        limit: Limit = 20,
    ) -> responses.SessionsResponse:
        """List recorded agent sessions, ordered by id, with the coordination protocols that each
        had and used, their outcomes, and its calls, tokens and cost. Start here."""
        selection = parse_selection(
            protocol=protocol, agent=agent, since=since, until=until, where=where
        )
        while True:
            page = await self._repository.get_page(selection, cursor, limit)
            response = responses.SessionsResponse(
                sessions=[
                    responses.SessionOverview.from_result(result, self._repository.catalog)
                    for result in page.sessions
                ],
                warnings=page.warnings,
                next_cursor=page.next_cursor,
            )
            # Only the repository can create the cursor of a shorter page, so query again.
            limit = _count_fitting_sessions(response)
            if limit == len(response.sessions):
                return response

    async def get_session(
        self,
        session_id: SessionId,
        part: Annotated[
            Part,
            Field(
                description="What to return in items. metrics: each value with its reasoning or "
                "skip reason. rules: each rule's status and violations. "
                "evidence: where a protocol was listed or called. skills: all listed "
                "or called skills. details: each protocol's options, scores and terms."
            ),
        ] = "metrics",
        cursor: Cursor = None,
        limit: Limit = 100,
    ) -> responses.SessionResponse:
        """Get the result of one session: which agents had and used each protocol, and the items
        that part selects."""
        if part == "details" and not self._repository.has_content:
            raise ContentWithheld("details are not served here, because of --no-content")
        result = await self._repository.get_result(session_id)
        items = _list_items(result, part)
        response = responses.SessionResponse(
            session=responses.SessionOverview.from_result(result, self._repository.catalog),
            protocols=[
                responses.ProtocolOverview(**dict(protocol)) for protocol in result.protocols
            ],
            part=part,
            total=None if items is None else len(items),
            items=items or [],
        )
        return paginate_response(response, "items", repr, cursor, limit)

    async def get_timeline(
        self,
        session_id: SessionId,
        about: Annotated[
            str | None,
            Field(
                description="Only the calls that support a finding, metric or phase, with the "
                "relevant quotes. Pass a key from links or phases, such as concord/verdict."
            ),
        ] = None,
        agent: Annotated[str | None, Field(description="Only this agent's calls.")] = None,
        call: Annotated[
            str | None, Field(description="The id of one call, to read its input and output.")
        ] = None,
        cursor: Cursor = None,
        limit: Limit = 30,
    ) -> responses.TimelineResponse:
        """Read what happened in a session: its turns, model calls and tool calls in order, each
        with a preview. Without about, agent, call or cursor, it also gives the agents' lanes, the
        protocols' phases, and links from each finding to its calls."""
        timeline = await self._timelines.get_timeline(session_id)
        if call:
            return await run_in_thread(lambda: _get_text_page(timeline, call, cursor))
        return await run_in_thread(lambda: _get_calls_page(timeline, about, agent, cursor, limit))

    async def compare(
        self,
        by: Annotated[
            str,
            Field(
                description="The key to group by: a label such as service.version or model, "
                "activated.PROTOCOL, rule.NAME, skill.NAME, skillVersion.NAME, "
                "or path when files are served."
            ),
        ],
        baseline: Annotated[
            str | None,
            Field(
                description="The group to compare with. By default the one named baseline, "
                "control, before or old, and otherwise the first."
            ),
        ] = None,
        pair_by: Annotated[
            str | None, Field(description="Pair the runs of one task: a label, or sessionId.")
        ] = None,
        measure: Annotated[
            _Names, Field(description="Only these measures. A protocol name selects its measures.")
        ] = (),
        min_effect: Annotated[float | str, Field(description=MIN_EFFECT_HELP)] = DEFAULT_MIN_EFFECT,
        lower_is_better: _LowerIsBetter = (),
        protocol: Protocols = (),
        agent: Agents = (),
        since: Since = None,
        until: Until = None,
        where: Where = (),
        cursor: Cursor = None,
        limit: Limit = 100,
    ) -> responses.CompareResponse:
        """Compare groups of sessions, with a difference and a confidence interval per measure.
        The verdict unknown means too few sessions, not that there is no difference."""
        measures = [name for value in measure for name in value.split(",")]
        report = await self._repository.get_comparison(
            ComparisonQuery(by, baseline, pair_by, measures, min_effect, lower_is_better),
            parse_selection(protocol=protocol, agent=agent, since=since, until=until, where=where),
        )
        response = responses.CompareResponse(**dict(report), total=len(report.comparisons))
        return paginate_response(
            response, "comparisons", attrgetter("group", "measure"), cursor, limit
        )

    async def list_rules(
        self,
        protocol: Protocols = (),
        agent: Agents = (),
        since: Since = None,
        until: Until = None,
        where: Where = (),
        lower_is_better: _LowerIsBetter = (),
        cursor: Cursor = None,
        limit: Limit = 20,
    ) -> responses.RulesResponse:
        """List the rules of the team's procedures, each with the number of sessions that passed
        and violated it, example violations, and the difference in scores and cost between those
        sessions. A difference shows association, not cause."""
        report = await self._repository.get_rules(
            parse_selection(protocol=protocol, agent=agent, since=since, until=until, where=where),
            lower_is_better,
        )
        response = responses.RulesResponse(**dict(report), total=len(report.rules))
        return paginate_response(response, "rules", attrgetter("protocol", "name"), cursor, limit)

    async def list_skills(
        self,
        protocol: Protocols = (),
        agent: Agents = (),
        since: Since = None,
        until: Until = None,
        where: Where = (),
        cursor: Cursor = None,
        limit: Limit = 50,
    ) -> responses.SkillsResponse:
        """List the agents' skills, with the number of sessions that listed and used each, and the
        token cost of listing it. Unused skills come first."""
        report = await self._repository.get_skills(
            parse_selection(protocol=protocol, agent=agent, since=since, until=until, where=where)
        )
        response = responses.SkillsResponse(**dict(report), total=len(report.skills))
        return paginate_response(response, "skills", attrgetter("name"), cursor, limit)

    async def list_metrics(
        self,
        protocol: Annotated[str | None, Field(description="Only this protocol's metrics.")] = None,
        cursor: Cursor = None,
        limit: Limit = 100,
    ) -> responses.MetricsResponse:
        """List the metrics, each with its formula, its range, whether higher or lower is better,
        and when it is skipped."""
        all_metrics = (await self._repository.list_metrics()).metrics
        selected = [
            metric
            for metric in all_metrics
            if (protocol or "").lower() in ("", metric.protocol.lower())
        ]
        if protocol and not selected:
            names = ", ".join(dict.fromkeys(metric.protocol for metric in all_metrics))
            raise InputError(f"no metrics are listed for {protocol!r}; expected one of {names}")
        response = responses.MetricsResponse(metrics=selected, total=len(selected))
        return paginate_response(response, "metrics", attrgetter("protocol", "name"), cursor, limit)


def _count_fitting_sessions(response: responses.SessionsResponse) -> int:
    return count_fitting_items(
        len(response.sessions),
        lambda count: response.model_copy(update={"sessions": response.sessions[:count]}),
    )


def _list_items(result: SessionResult, part: Part) -> list[Any] | None:
    match part:
        case "metrics":
            return [
                responses.ProtocolMetric(protocol=protocol.name, metric=item)
                for protocol in result.protocols
                for item in protocol.metrics
            ]
        case "rules":
            return [
                responses.ProtocolRule(protocol=protocol.name, rule=item)
                for protocol in result.protocols
                for item in protocol.rules
            ]
        case "evidence":
            return [
                responses.ProtocolEvidence(protocol=protocol.name, evidence=item)
                for protocol in result.protocols
                for item in protocol.evidence
            ]
        case "details":
            return [
                responses.ProtocolDetails(protocol=protocol.name, details=protocol.details)
                for protocol in result.protocols
                if protocol.details
            ]
        case "skills":
            return result.skills


def _get_calls_page(
    timeline: Timeline, about: str | None, agent: str | None, cursor: str | None, limit: int
) -> responses.TimelineResponse:
    def build_response(count: int) -> responses.TimelineResponse:
        page = timeline.get_page(cursor=cursor, limit=count, about=about, agent=agent)
        if agent and not about and not page.total:
            agents = ", ".join(repr(lane.agent) for lane in page.lanes)
            raise InputError(f"agent {agent!r} made no call in this session; these did: {agents}")
        if about or agent or cursor:
            page = page.model_copy(update={"lanes": [], "phases": [], "links": []})
        return responses.TimelineResponse(timeline=page, next_cursor=page.next_cursor)

    return build_response(count_fitting_items(limit, build_response))


def _get_text_page(timeline: Timeline, call: str, cursor: str | None) -> responses.TimelineResponse:
    # The prefix prevents a cursor for calls from being read as a text offset.
    digits = cursor.removeprefix("text-") if cursor else "0"
    if digits == cursor or not digits.isdecimal() or len(digits) > 10:
        raise InputError("invalid cursor for this call's text; start without one")

    def build_response(characters: int) -> responses.TimelineResponse:
        text = timeline.get_text(call, offset=int(digits), limit=characters)
        offset = max((part.next_offset or 0 for part in text.parts), default=0)
        return responses.TimelineResponse(
            text=text, next_cursor=f"text-{offset}" if offset else None
        )

    return build_response(count_fitting_items(DEFAULT_TEXT_LIMIT, build_response))
