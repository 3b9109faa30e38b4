"""Replaces API keys, tokens, private keys and passwords in text with placeholders.

The patterns are the LangSmith SDK's rules for agent traces. They run on RE2, which tests all of
them in one linear pass. Each match is then validated, because the rules also match source code.

Payloads are often JSON inside JSON. Matching therefore runs on an unescaped copy, and the offsets
are mapped back: all other bytes stay as they are, and valid JSON stays valid.
"""

import base64
import hashlib
import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

from pydantic import Field
lazy import re2
lazy from langsmith import anonymizer

from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.base.settings import MIB, Settings

#: A secret that could be guessed gets no hash, since a dictionary attack would reverse it.
UNHASHED_PLACEHOLDER = "[MASKED_SECRET]"
PLACEHOLDER = defer_regex(r"\[MASKED_SECRET(?:_[0-9a-f]{8})?\]")

#: Formats that the library lacks: more providers, and private keys in Base64 or truncated.
_EXTRA_PATTERNS = (
    r"(?:hf_|gsk_|xai-|pplx-|sk-or-v1-|r8_|tvly-(?:dev-|prod-)?|ntn_|lin_api_|do[opr]_v1_|whsec_"
    r"|AGE-SECRET-KEY-)[A-Za-z0-9]{32,}",
    r"(?:GOCSPX-|dckr_pat_|nvapi-|glsa_|sk-lf-)[A-Za-z0-9_-]{27,}",
    r"(?:hvs\.[A-Z]|ATATT3|ABSK)[A-Za-z0-9_+/-]{60,}=*",
    r"dapi[0-9a-f]{32}",
    *(
        # 18 bytes encode to whole Base64 groups, and distinguish a key from a certificate.
        base64.b64encode(f"-----BEGIN {kind}PRIVATE".encode()[:18]).decode() + r"[A-Za-z0-9+/]+=*"
        for kind in ("", "RSA ", "EC ", "OPENSSH ")
    ),
    r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----"
    r"(?:\s*(?:\d+[^\w\s\x22]{0,3}\s*)?[A-Za-z0-9+/=]{16,})+",
)
_NAME = r"(?:api[ _-]?key|(?:secret|access|private)[ _-]?key|secret|token|password)"
#: Contexts that the library lacks, in which a value is a secret only if ``_is_random``.
_RANDOM_VALUE_PREFIXES = (
    rf"""(?i:{_NAME}(?:["']\]\s*=|["']?\s*(?::=|=>)|:\s*\w+\s*=|\s+is:?\s+|>)\s*["'`]?)""",
    rf"""(?i:--[a-z-]*{_NAME}(?:\s+|["'],\s*)["']?)""",
    rf"""(?i:{_NAME}["']?,?\s*["']?value["']?:\s*(?:\{{\s*"stringValue":\s*)?["']?)""",
    r"""(?:[A-Z]_KEY|AccountKey|(?i:subscription-key))["']?\s*[:=]\s*["']?""",
    r"[?&](?:key|sig|X-Amz-Signature|X-Goog-Signature)=",
    r"""(?i:cookie["']?:\s*["']?(?:[^\s"']+;\s*)*[\w.-]*(?:session|sid|auth)[\w.-]*=)""",
    r'"auth":\s*"',
    r"discord\.com/api/webhooks/\d+/",
    r"api\.telegram\.org/bot\d+:",
)
#: Contexts that the library lacks, in which a value with a letter and a digit is a password.
_PASSWORD_PREFIXES = (
    r"""[A-Z]_(?:PASS|PWD|PASSPHRASE)["']?\s*[:=]\s*["']?""",
    r"""(?i:<password>|--password\s+["']?)""",
    r"""curl\s+(?:[^\n|;]*\s+)?(?:-u|--user)\s+["']?[\w.@-]+:""",
)
#: The library's rule ends a value at ``&`` or ``;``, even between quotes.
_QUOTED_PASSWORD = (
    r"""(?i)((?:passw(?:or)?d|secret(?:_?key)?)["']?\s*[:=]\s*["'])[^\s"']{6,}(["'])"""
)
#: A database password with an unencoded slash, and a URL that is itself percent-encoded.
_URL_PASSWORD_PATTERNS = (
    r"((?:postgres|mysql|mariadb|mongodb|redis|amqp|neo4j|bolt)[a-z0-9+]*://[^:@/\s]*:)[^@\s]+(@)",
    r"(?i)(%3A%2F%2F[\w.-]*%3A)(?:[\w.~-]|%25)+(%40)",
)
# RE2 has no lookahead. Without one, a pattern matches at least as much.
_LOOKAHEAD = defer_regex(r"\(\?[!=][^()]*\)")
_WHITESPACE = defer_regex(rb"\\s(?=[*+])")

_ESCAPE = defer_regex(rb"\\+([nrt]|u[0-9a-fA-F]{4})?")
_ASCII_ESCAPE = defer_regex(rb"\\u00(?!5[cC])([0-7][0-9a-fA-F])")
_UNICODE_ESCAPE = defer_regex(rb"\\u[0-9a-fA-F]{4}")

# A token may follow a percent-encoded character or a terminal color code.
_TOKEN_BOUNDARY = defer_regex(rb"(?:\A|[^A-Za-z0-9]|%[0-9A-Fa-f]{2}|[\[;]\d*m)\Z")
_BASE64_LINE = defer_regex(rb"[A-Za-z0-9+/=]{16,}")
_NEXT_BASE64_LINE = defer_regex(rb"[^A-Za-z0-9]{1,40}?([A-Za-z0-9+/=]{16,})")
_CHARACTER_RUN = defer_regex(rb"[A-Z]?[a-z]+|[A-Z]+|\d+")
_UNQUOTED_VALUE = defer_regex(rb"[^,)\]}>`|\xe2-\xf4]*")
_JSON_SCALAR = defer_regex(rb"-?\d[\d.eE+-]*|true|false|null")
_EXPRESSION = defer_regex(rb"\A(?:[$%<,:=\]}]|\.{0,2}/|\*+\Z)|[(\[{]|://|\.\.\.")
_URL_TEMPLATE = defer_regex(rb"\$\{.*|\$[A-Za-z_]+|[{<\[].*[}>\]]|%s|\*+|\d+[?#,/].*")
_URL_PASSWORD_REST = defer_regex(rb"(?:@[^@/?#\s\"',]{0,100}(?=@)){0,5}")
_PASSWORD_NAME = defer_regex(rb"(?i)passw(?:or)?d[\"']?\s*[:=]")
_CREDENTIAL_NAME = defer_regex(rb"(?i)(?:passw(?:or)?d|secret|key)[\"']?\s*[:=]|authorization")
_ENVIRONMENT_ASSIGNMENT = defer_regex(rb"[A-Z0-9_]+(?:=|: )")
_BASE64_KEY = defer_regex(rb"[A-Za-z0-9+/]{40,}=*")
_TEMPLATE = defer_regex(rb"\A[$%<,:=+.\[\]{}/*]|\$[({]|\{\w*\}|://|\.\.\.|\[MASKED_")
#: Type names and schema keywords.
_KEYWORD = defer_regex(
    rb"(?i:string|required|optional|missing|undefined)|SecretStr|(?:Uint|Base)\d+[A-Z][a-z]+"
)
_PUBLIC_KEY_NAME = defer_regex(rb"(?:PUBLIC|PUBLISHABLE|CACHE|IDEMPOTENCY|PARTITION|GPG)_KEY\W*\Z")
#: After a match, the search resumes this many bytes before its end, in case it was rejected.
_RESCAN_BYTES = 64
_WINDOW_LENGTH, _WINDOW_OVERLAP = MIB, 64 * 1024


class MaskingSettings(Settings):
    """Masking of secrets in sessions."""

    mask_secrets: bool = Field(
        True, description="Replace API keys, tokens, private keys and passwords with placeholders."
    )


class _Secret(NamedTuple):
    start: int
    end: int
    #: Whether it has a provider's format, as opposed to being identified by the text around it.
    has_known_format: bool = False


#: Takes the text, the matched prefix, and the start and end of the candidate.
type _Validator = Callable[[bytes, bytes, int, int], Iterator[_Secret]]


class _Rule(NamedTuple):
    source: bytes
    #: The groups that are kept before and after the secret.
    prefix_groups: list[int]
    suffix_groups: list[int]
    validate: _Validator


def mask_text(text: str, *, exempt: Collection[str] = ()) -> str:
    """Return ``text`` with placeholders, or the same object if it has no secret.

    A match that is part of a string in ``exempt`` is kept.
    """
    if not _has_candidate(text):
        return text
    encoded = text.encode(errors="surrogatepass")
    unescaped = _unescape(encoded)
    if not (secrets := _merge_overlaps(_find_secrets(unescaped))):
        return text
    offsets = _OffsetMap(encoded)
    parts, position = list[bytes](), 0
    for start, end, has_known_format in secrets:
        value = unescaped[start:end]
        if not any(value.decode(errors="replace") in identifier for identifier in exempt):
            placeholder = _make_placeholder(value, has_known_format).encode()
            parts += [encoded[position : offsets.to_escaped(start)], placeholder]
            position = offsets.to_escaped(end)
    return b"".join([*parts, encoded[position:]]).decode(errors="surrogatepass")


def mask_if_enabled(text: str, *, exempt: Collection[str] = ()) -> str:
    """Return ``mask_text(text)``, or ``text`` if ``MaskingSettings`` turns masking off."""
    masked = mask_text(text, exempt=exempt)
    # Reading the settings costs more than the scan, so it comes second.
    return masked if masked is text or MaskingSettings.load().mask_secrets else text


def _make_placeholder(value: bytes, has_known_format: bool) -> str:
    if not (has_known_format or _is_random(value)):
        return UNHASHED_PLACEHOLDER
    # Line endings and non-ASCII characters vary with the encoding of the payload.
    digest = hashlib.sha256(re.sub(rb"[^!-~]", b"", value)).hexdigest()
    return f"[MASKED_SECRET_{digest[:8]}]"


def _is_random(value: bytes) -> bool:
    """Whether ``value`` changes between digits and letter cases more often than words do."""
    sample = value[:64]
    run_count = len(_CHARACTER_RUN.findall(sample))
    return len(sample) >= 20 and len(set(sample)) >= 10 and run_count >= max(8, len(sample) // 4)


@cache
def _compile_rules() -> tuple[Any, list[_Rule]]:
    """Return a prefilter, and the rule for each of its first indices.

    The prefilter is an RE2 set that matches wherever a rule does, even if the backslash of each
    escape was deleted and its letter left.
    """
    marker = anonymizer.SECRET_PLACEHOLDER
    prefilter, rules = re2.Set.SearchSet(_build_options()), []
    for expression, template, validate in _list_rule_sources(marker):
        if isinstance(expression, re.Pattern):
            expression = ("(?i)" if expression.flags & re.IGNORECASE else "") + expression.pattern
        source = _LOOKAHEAD.sub("", expression).encode()
        prefilter.Add(_WHITESPACE.sub(rb"[\\snrt]", source).replace(rb"\b", b""))
        before, after = (
            list(map(int, re.findall(r"\d+", side))) for side in template.split(marker)
        )
        rules.append(_Rule(source, before, after, validate))
    prefilter.Add(rb"u00[0-7]|PRIVATE KEY")
    prefilter.Compile()
    return prefilter, rules


@cache
def _compile_regex(source: bytes) -> Any:
    return re2.compile(source, _build_options())


def _build_options() -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    return options


def _list_rule_sources(marker: str) -> Iterator[tuple[str | re.Pattern[str], str, _Validator]]:
    """Yield each rule's pattern, its replacement template around ``marker``, and its validator."""
    prefixed, enclosed = rf"\1{marker}", rf"\1{marker}\2"
    for rule in anonymizer.DEFAULT_SECRET_RULES:
        template = rule["replace"] or marker
        if template == marker:
            yield rule["pattern"], template, _validate_token
        elif template.endswith(marker):
            yield rule["pattern"], template, _validate_named_value
        else:
            yield rule["pattern"], template, _validate_url_password
    for pattern in _EXTRA_PATTERNS:
        yield pattern, marker, _validate_token
    for pattern in _URL_PASSWORD_PATTERNS:
        yield pattern, enclosed, _validate_url_password
    for prefix in _RANDOM_VALUE_PREFIXES:
        yield rf"({prefix})[\w+/%-]{{20,}}=*", prefixed, _validate_random_value
    for prefix in _PASSWORD_PREFIXES:
        yield rf"""({prefix})[^\s"'`&;,<)\]}}]{{6,}}""", prefixed, _validate_password
    yield r"(https?://)[\w-]{20,}(@)", enclosed, _validate_random_value
    yield _QUOTED_PASSWORD, enclosed, _validate_quoted_password


def _has_candidate(text: str) -> bool:
    """Run the prefilter in overlapping windows, so that a large payload is never copied whole."""
    prefilter, _ = _compile_rules()
    for start in range(0, len(text), _WINDOW_LENGTH):
        window = text[start : start + _WINDOW_LENGTH + _WINDOW_OVERLAP]
        # Deleting the backslashes is several times faster than decoding the escapes.
        if prefilter.Match(window.encode(errors="surrogatepass").replace(b"\\", b"")):
            return True
    return False


def _find_secrets(text: bytes) -> Iterator[_Secret]:
    prefilter, rules = _compile_rules()
    candidates = prefilter.Match(text) or ()
    for rule in (rules[index] for index in candidates if index < len(rules)):
        position = 0
        while match := _compile_regex(rule.source).search(text, position):
            prefix = b"".join(match[group] or b"" for group in rule.prefix_groups)
            suffix = b"".join(match[group] or b"" for group in rule.suffix_groups)
            start, end = match.start() + len(prefix), match.end() - len(suffix)
            yield from rule.validate(text, prefix, start, end)
            position = max(start + 1, end - _RESCAN_BYTES)


def _validate_token(text: bytes, _prefix: bytes, start: int, end: int) -> Iterator[_Secret]:
    if not text.startswith(b"-----BEGIN", start):
        # Otherwise "task-admin-..." would contain an OpenAI key.
        if _TOKEN_BOUNDARY.search(text[max(start - 8, 0) : start]):
            yield _Secret(start, end, True)
    elif b'"' in text[start:end]:
        # The key spans several string literals, whose delimiters must stay.
        position = text.index(b"PRIVATE KEY", start) + len(b"PRIVATE KEY")
        while line := _NEXT_BASE64_LINE.match(text, position, end):
            yield _Secret(*line.span(1), True)
            position = line.end()
    elif _BASE64_LINE.search(text, start, end):
        yield _Secret(start, end, True)


def _validate_url_password(text: bytes, prefix: bytes, start: int, end: int) -> Iterator[_Secret]:
    password = text[start:end]
    # With a quote, the match runs from one JSON value into a later one.
    if b'"' in prefix + password or b"'" in prefix or _URL_TEMPLATE.fullmatch(password):
        return
    # An image reference with a tag and a digest, such as docker://node:20@sha256:...
    if text.startswith(b"@sha256:", end):
        return
    # The password itself may contain an @.
    rest = _URL_PASSWORD_REST.match(text, end)
    yield _Secret(start, rest.end() if rest else end)


def _validate_random_value(text: bytes, _prefix: bytes, start: int, end: int) -> Iterator[_Secret]:
    value = text[start:end]
    is_path = value.startswith(b"/") and not _BASE64_KEY.fullmatch(value)
    is_public = _PUBLIC_KEY_NAME.search(text, max(start - 32, 0), start)
    if _is_random(value) and re.search(rb"\d", value) and not (is_path or is_public):
        yield _Secret(start, end)


def _validate_password(text: bytes, _prefix: bytes, start: int, end: int) -> Iterator[_Secret]:
    value = text[start:end]
    is_alphanumeric = re.search(rb"\d", value) and re.search(rb"[A-Za-z]", value)
    if is_alphanumeric and not (_EXPRESSION.search(value) or _JSON_SCALAR.fullmatch(value)):
        yield _Secret(start, end)


def _validate_quoted_password(
    text: bytes, prefix: bytes, start: int, end: int
) -> Iterator[_Secret]:
    """Accept a string literal with punctuation that ``_validate_named_value`` takes for code."""
    value = text[start:end]
    is_literal = text[end : end + 1] == prefix[-1:] and not _TEMPLATE.search(value)
    if is_literal and re.search(rb"[&;(\[{]", value) and re.search(rb"\d", value):
        yield _Secret(start, end)


def _validate_named_value(text: bytes, prefix: bytes, start: int, end: int) -> Iterator[_Secret]:
    """Validate the value after a name such as ``api_key=`` or ``Bearer``."""
    value = text[start:end]
    is_quoted = prefix.endswith((b'"', b"'"))
    if len(words := value.split()) > 1:
        # An authentication scheme precedes the credential.
        value, start, prefix = words[-1], end - len(words[-1]), b"authorization"
    if not is_quoted and (unquoted := _UNQUOTED_VALUE.match(value)):
        value = unquoted[0].rstrip(b".")
    # A Base64 key may start with a slash, as a path does.
    is_base64_key = _BASE64_KEY.fullmatch(value) and _is_random(value)
    if len(value) < 6 or _KEYWORD.fullmatch(value):
        return
    if _EXPRESSION.search(value) and not is_base64_key:
        return
    if not is_quoted and b'"' in prefix and _JSON_SCALAR.fullmatch(value):
        return
    has_digit = bool(re.search(rb"\d", value))
    if _is_random(value):
        is_secret = has_digit or b"." not in value
    elif b"\n" in prefix:
        is_secret = False
    elif _PASSWORD_NAME.search(prefix):
        is_whole_literal = is_quoted and text[end : end + 1] == prefix[-1:]
        is_variable = _ENVIRONMENT_ASSIGNMENT.fullmatch(prefix) and (
            prefix.endswith(b"=") or value.isalpha()
        )
        is_secret = has_digit or is_whole_literal or bool(is_variable)
    elif prefix.rstrip().lower().endswith(b"basic"):
        is_secret = not value[1:].islower()
    else:
        is_named = _CREDENTIAL_NAME.search(prefix) or len(value) >= 16
        is_secret = has_digit and not value.isdigit() and b"." not in value and bool(is_named)
    if is_secret:
        yield _Secret(start, start + len(value))


def _merge_overlaps(secrets: Iterable[_Secret]) -> list[_Secret]:
    merged: list[_Secret] = []
    for secret in sorted(secrets):
        if merged and secret.start < merged[-1].end:
            previous = merged.pop()
            has_known_format = previous.has_known_format or secret.has_known_format
            secret = _Secret(previous.start, max(previous.end, secret.end), has_known_format)
        merged.append(secret)
    return merged


def _unescape(text: bytes) -> bytes:
    """Decode each match of ``_ESCAPE`` to one byte, or to none if it has only backslashes."""
    if b"\\" not in text:
        return text
    text = text.replace(b"\\n", b"\n").replace(b"\\r", b"\r").replace(b"\\t", b"\t")
    if b"\\u" in text:
        text = _ASCII_ESCAPE.sub(lambda match: bytes([int(match[1], 16)]), text)
        text = _UNICODE_ESCAPE.sub(b"\xe2", text)
    return text.replace(b"\\", b"")


class _OffsetMap:
    """Converts offsets in ``_unescape(text)`` to offsets in ``text``."""

    def __init__(self, text: bytes) -> None:
        self._positions: list[int] = []
        self._removed_counts = [0]
        for escape in _ESCAPE.finditer(text):
            removed_count = self._removed_counts[-1]
            self._positions.append(escape.start() - removed_count)
            self._removed_counts.append(removed_count + len(escape[0]) - bool(escape[1]))

    def to_escaped(self, offset: int) -> int:
        return offset + self._removed_counts[bisect_left(self._positions, offset)]
