"""opencode sessions: the `opencode export` format, and the storage that is converted to it.

The storage is a SQLite database, or in early releases a tree of small files.

The messages of opencode 2 have another shape, and are first converted to that of opencode 1.

Only conversations and skill listings are read. The database also holds the user's access tokens.
"""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
lazy from html import escape

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.base.errors import InputError
from cognition_protocols.session import UNKNOWN_AGENT
from cognition_protocols.session.messages import SYSTEM, extract_content_text, normalize_messages
from cognition_protocols.session.model import MAIN_AGENT
from cognition_protocols.session.payloads import (
    JsonObject,
    decode_payload,
    get_first_value,
    to_list,
    to_number,
    to_object,
    to_text,
)
from cognition_protocols.traces.fragments import SessionIdCandidate, TraceFragment
from cognition_protocols.traces.history.entries import (
    HistoryEntry,
    build_message,
    build_usage,
    count_output_tokens,
    to_count,
)
from cognition_protocols.traces.history.reader import HistoryFormat
from cognition_protocols.traces.provider_usage import read_service_tier
from cognition_protocols.traces.values import (
    get_object_list,
    hash_json,
    to_unix_seconds,
    validate_session_id,
)

_NO_TOTAL = CodedWarning(
    "TokensUncertain",
    "opencode recorded no total of tokens, so reasoning was added to the output; "
    "its early releases had already included it for some providers",
)


class Opencode(HistoryFormat):
    service = "opencode"
    accepts_spilled_lists = True

    def can_parse(self, document: JsonObject) -> bool:
        session = to_text(to_object(document.get("info")).get("id"))
        return "messages" in document and session.startswith("ses")

    def split(self, document: JsonObject) -> Iterator[TraceFragment | SessionIdCandidate]:
        info = to_object(document["info"])
        session = validate_session_id(info.get("parentID") or info["id"])
        thread = to_text(info["id"]) if info.get("parentID") else ""
        self._session_times.setdefault(session, _get_time(info, "created"))
        for message in get_object_list(document, "messages"):
            if "type" in message:
                message = _convert_v2_message(message)
            message_info = to_object(message.get("info"))
            agent = to_text(get_first_value(message_info, "agent", "mode"))
            parse_message = (
                _parse_assistant_message
                if message_info.get("role") == "assistant"
                else _parse_user_message
            )
            key = to_text(message_info.get("id")) or hash_json(message)
            for entry in parse_message(key, message_info, get_object_list(message, "parts")):
                entry.thread = thread
                entry.agent = agent or (UNKNOWN_AGENT if thread else MAIN_AGENT)
                yield from self._emit_fragments(entry, session, version=info.get("version"))


def _convert_v2_message(message: JsonObject) -> JsonObject:
    kind, model = message["type"], to_object(message.get("model"))
    info = message | {"role": kind, "modelID": model.get("id")}
    info["providerID"] = model.get("providerID")
    parts: list[JsonObject] = []
    if kind == "assistant" or (kind == "compaction" and message.get("tokens")):
        info |= {"role": "assistant", "tokens": _add_total(to_object(message.get("tokens")))}
        parts = list(map(_convert_v2_part, get_object_list(message, "content")))
    elif kind in ("user", "synthetic", SYSTEM):
        parts = [{"type": "text", "text": message.get("text"), "synthetic": kind != "user"}]
    # The harness inserts a skill that the user selected, under the id that the skill tool takes.
    for skill in [message] if kind == "skill" else get_object_list(message, "skills"):
        text = f'<skill_content name="{to_text(get_first_value(skill, "skill", "id"))}">'
        parts.append({"type": "text", "text": text, "synthetic": True})
    return {"info": info, "parts": parts}


def _add_total(tokens: JsonObject) -> JsonObject:
    """Add the total that opencode 2 omits. None of its counts includes another."""
    counts = [*tokens.values(), *to_object(tokens.get("cache")).values()]
    return {"total": sum(map(to_count, counts))} | tokens


def _convert_v2_part(part: JsonObject) -> JsonObject:
    if part.get("type") != "tool":
        return part
    state, time = to_object(part.get("state")), to_object(part.get("time"))
    error = to_object(state.get("error")).get("message")
    converted = {
        "output": extract_content_text(state.get("content")) or error or "",
        "time": {"start": time.get("created"), "end": time.get("completed")},
    }
    return part | {"tool": part.get("name"), "callID": part.get("id"), "state": state | converted}


def _get_time(source: JsonObject, key: str) -> float:
    return to_unix_seconds(to_object(source.get("time")).get(key))


def _parse_user_message(
    key: str, message_info: JsonObject, parts: list[JsonObject]
) -> Iterator[HistoryEntry]:
    role = SYSTEM if message_info.get("role") == SYSTEM else "user"
    for index, part in enumerate(parts):
        if part.get("type") == "text" and not part.get("ignored"):
            messages = [build_message(role, to_text(part.get("text")))]
            time = _get_time(message_info, "created")
            yield HistoryEntry(
                f"{key}-{index}", time, messages, is_meta=bool(part.get("synthetic"))
            )


def _parse_assistant_message(
    key: str, message_info: JsonObject, parts: list[JsonObject]
) -> Iterator[HistoryEntry]:
    """Yield an assistant message's entries. It is one model call, or in early releases per step."""
    steps: list[list[JsonObject]] = [[]]
    for part in parts:
        if part.get("type") == "step-start" and _get_step_tokens(steps[-1]):
            steps.append([])
        steps[-1].append(part)
    time = _get_time(message_info, "created")
    for index, step in enumerate(steps):
        reply = f"{key}-step{index}" if index else key
        entries = [
            e
            for part_index, part in enumerate(step)
            for e in _parse_part(f"{reply}-{part_index}", reply, part)
        ]
        tokens = _get_step_tokens(step) or ({} if index else to_object(message_info.get("tokens")))
        # A step's tools may run concurrently. Only the step's start is sure to precede them all.
        for entry in entries:
            entry.time = max(entry.time, time)
        time = max((entry.time for entry in entries), default=time)
        is_last = step is steps[-1]
        end = HistoryEntry(
            reply,
            max(time, _get_time(message_info, "completed") if is_last else 0),
            [],
            reply=reply,
        )
        end.model, end.provider = (
            to_text(message_info.get("modelID")),
            to_text(message_info.get("providerID")),
        )
        end.failed = is_last and bool(message_info.get("error"))
        end.service_tier = read_service_tier(to_object(message_info.get("providerState")))
        _set_usage(tokens, end)
        # A fork gives the copied messages new ids, and leaves the other fields unchanged.
        created = _get_time(message_info, "created")
        end.origin = hash_json([created or key, index, end.usage and end.usage.total, end.model])
        # A command that the user ran is stored as a reply with only a tool part.
        if step and not end.usage and all(part.get("type") == "tool" for part in step):
            for entry in (*entries, end):
                entry.is_meta = True
        yield from (*entries, end)


def _get_step_tokens(step: list[JsonObject]) -> JsonObject:
    ends = (part for part in reversed(step) if part.get("type") == "step-finish")
    return to_object(next(ends, {}).get("tokens"))


def _parse_part(key: str, reply: str, part: JsonObject) -> Iterator[HistoryEntry]:
    if part.get("type") == "text":
        messages = normalize_messages({"role": "assistant", "content": to_text(part.get("text"))})
        yield HistoryEntry(key, _get_time(part, "start"), messages, reply=reply)
    elif part.get("type") == "tool":
        state, call_id = to_object(part.get("state")), to_text(part.get("callID")) or key
        request = {"id": call_id, "name": part.get("tool"), "input": state.get("input")}
        start = _get_time(state, "start")
        yield HistoryEntry(
            key, start, normalize_messages(request | {"type": "tool_use"}), reply=reply
        )
        if state.get("status") in ("completed", "error"):
            outcome = {
                "content": get_first_value(state, "output", "error"),
                "status": state["status"],
            }
            result_messages = normalize_messages(outcome | {"type": "tool_result", "id": call_id})
            result = HistoryEntry(
                f"{key} result", max(_get_time(state, "end"), start), result_messages
            )
            metadata = to_object(state.get("metadata"))
            # The output that the model sees does not include the exit code.
            if (code := to_number(metadata.get("exit"))) is not None:
                result.exit_code, result.failed_tool = int(code), call_id if code else ""
            if part.get("tool") in ("task", "subagent"):
                result.subagent = to_text(get_first_value(metadata, "sessionId", "sessionID"))
            yield result


def _set_usage(tokens: JsonObject, entry: HistoryEntry) -> None:
    """Set ``entry.usage``. opencode's input excludes the cache, and its output the reasoning."""
    cache = to_object(tokens.get("cache"))
    read, written = to_count(cache.get("read")), to_count(cache.get("write"))
    keys = ("input", "output", "reasoning", "total")
    uncached, output, reasoning, total = (to_count(tokens.get(key)) for key in keys)
    prompt = uncached + read + written
    entry.usage = build_usage(
        prompt, count_output_tokens(prompt, output, reasoning, total), read, written
    )
    if not total and 0 < reasoning <= output:
        entry.warning = _NO_TOTAL


_SQLITE_MAGIC = b"SQLite format 3\0"
_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table'"
_SESSIONS = "SELECT id, parent_id, version, time_created FROM {table} ORDER BY time_created, id"
# Select the ids first, so that SQLite never has to sort the large data column.
_MESSAGES = "SELECT session_id, id FROM message ORDER BY time_created, id"
_PARTS = "SELECT message_id, id FROM part ORDER BY id"
_V1_TABLES = {"session", "message", "part"}
# Release 2 copies existing sessions into new tables, and then writes only to those.
_V2_TABLES = {"session_v2", "session_message"}
_V2_MESSAGES = "SELECT id, type, data FROM session_message WHERE session_id = ? ORDER BY seq"
# The content of a reply that was still being written.
_V2_PARTS = "SELECT type, data FROM session_part WHERE message_id = ? ORDER BY ordinal"
_V2_SKILL_KEYS = ("id", "name", "description")
_V2_LISTING_TABLES = {"instruction_state", "instruction_blob"}
_V2_LISTINGS = """
    SELECT value FROM instruction_state JOIN instruction_blob ON hash IN (
        json_extract(initial_values, '$."core/skill-guidance"'),
        json_extract(current_values, '$."core/skill-guidance"')
    ) WHERE session_id = ? ORDER BY hash
"""


def export_store(path: Path) -> Iterator[bytes] | None:
    """Return JSON lines in the `opencode export` format, or None if ``path`` is not a store."""
    with path.open("rb") as file:
        is_database = file.read(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC
    if is_database:
        documents = _read_database(path)
    elif _is_session_file(path):
        documents = _read_file_tree(path.resolve())
    else:
        return None
    return (json.dumps(document).encode() + b"\n" for document in documents)


def _is_session_file(path: Path) -> bool:
    is_candidate = path.name.startswith("ses_") or path.is_symlink()
    return is_candidate and path.resolve().match("storage/session/*/ses_*.json")


def _read_database(path: Path) -> Iterator[JsonObject]:
    # If there is no write-ahead log, mode=ro would create one, or fail in a read-only directory.
    path = path.resolve()
    mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True)) as database:
            database.execute("BEGIN")
            tables = {name for (name,) in database.execute(_TABLES)}
            has_v1, has_v2 = tables >= _V1_TABLES, tables >= _V2_TABLES
            if not has_v1 and not has_v2:
                raise InputError("not a trace; the only supported SQLite database is opencode's")
            v1_sessions = _read_sessions(database, "session") if has_v1 else {}
            v2_sessions = _read_sessions(database, "session_v2") if has_v2 else {}
            if not v1_sessions and not v2_sessions:
                raise InputError("opencode's database contains no session")
            if has_v1:
                yield from _export_v1_rows(database, v1_sessions)
            migrated = {key for _, key in database.execute(_MESSAGES)} if has_v1 and has_v2 else ()
            for key, info in v2_sessions.items():
                yield {"info": info, "messages": []}
                for message in _read_v2_messages(database, key, tables):
                    if message["id"] not in migrated:
                        yield {"info": info, "messages": [message]}
    except sqlite3.Error as error:
        # The error's own text may quote a row.
        name = getattr(error, "sqlite_errorname", "text that is not UTF-8")
        raise InputError(f"cannot be read as opencode's database: {name}") from None


def _read_sessions(database: sqlite3.Connection, table: str) -> dict[str, JsonObject]:
    sessions: dict[str, JsonObject] = {}
    for key, parent, version, created in database.execute(_SESSIONS.format(table=table)):
        # A subagent's subagent belongs to the same conversation.
        root = sessions.get(parent, {}).get("parentID") or parent
        info = {"id": str(key), "parentID": root and str(root), "version": str(version)}
        sessions[key] = info | {"time": {"created": str(created)}}
    return sessions


def _read_v2_messages(
    database: sqlite3.Connection, session: str, tables: set[str]
) -> Iterator[JsonObject]:
    for index, (key, kind, data) in enumerate(database.execute(_V2_MESSAGES, (session,))):
        message = _decode_object(data, "a row of the table session_message")
        if not index and tables >= _V2_LISTING_TABLES:
            for number, (skills,) in enumerate(database.execute(_V2_LISTINGS, (session,))):
                listing = {"type": "system", "text": _format_listing(skills)}
                yield listing | {"id": f"{session}-skills{number}", "time": message.get("time")}
        if kind == "assistant" and not message.get("content") and "session_part" in tables:
            message["content"] = [
                _decode_object(part, "a row of the table session_part") | {"type": str(part_type)}
                for part_type, part in database.execute(_V2_PARTS, (key,))
            ]
        yield message | {"id": str(key), "type": str(kind)}


def _format_listing(skills_json: object) -> str:
    """Rebuild the listing in a system prompt from the skills that opencode 2 stored for it."""
    lines = ["<available_skills>"]
    for skill in map(to_object, to_list(decode_payload(str(skills_json)))):
        fields = {key: escape(str(skill.get(key)), quote=False) for key in _V2_SKILL_KEYS}
        lines += ["  <skill>", *(f"    <{k}>{v}</{k}>" for k, v in fields.items()), "  </skill>"]
    return "\n".join([*lines, "</available_skills>"])


def _export_v1_rows(
    database: sqlite3.Connection, sessions: dict[str, JsonObject]
) -> Iterator[JsonObject]:
    def read_row(table: str, key: str) -> JsonObject:
        row = database.execute(f"SELECT data FROM {table} WHERE id = ?", (key,)).fetchone()
        return _decode_object(row and row[0], f"a row of the table {table}") | {"id": str(key)}

    yield from ({"info": info, "messages": []} for info in sessions.values())
    parts: dict[str, list[str]] = {}
    for message, part in database.execute(_PARTS):
        parts.setdefault(message, []).append(part)
    for session, key in database.execute(_MESSAGES):
        message_parts = [read_row("part", part) for part in parts.pop(key, ())]
        info = sessions.get(session) or {"id": str(session)}
        yield {
            "info": info,
            "messages": [{"info": read_row("message", key), "parts": message_parts}],
        }


def _read_file_tree(path: Path) -> Iterator[JsonObject]:
    def read_file(file: Path) -> JsonObject:
        return _decode_object(file.read_bytes(), file.name)

    storage, info = path.parents[2], read_file(path)
    yield {"info": info, "messages": []}
    for message in sorted((storage / "message" / path.stem).glob("msg_*.json")):
        parts = sorted((storage / "part" / message.stem).glob("prt_*.json"))
        yield {
            "info": info,
            "messages": [{"info": read_file(message), "parts": [*map(read_file, parts)]}],
        }


def _decode_object(text: str | bytes, description: str) -> JsonObject:
    try:
        return to_object(json.loads(text))
    except TypeError, ValueError:
        raise InputError(f"{description} is invalid JSON") from None
