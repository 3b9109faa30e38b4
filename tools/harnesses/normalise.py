"""Replace random ids and real timestamps with sequential ones, preserving equality and order."""

import re
from bisect import bisect_left
from datetime import UTC, datetime
from decimal import Decimal

_SECOND = 10**9
_START = int(datetime(2026, 1, 1, tzinfo=UTC).timestamp()) * _SECOND
_STEP = _SECOND // 100
_MAX_NAME_LENGTH = 20
_MAX_OFFSET = 86_400 * _SECOND

# An id may follow an escaped line break, which ends in a letter.
_ID_BOUNDARY = r"(?:(?<![0-9A-Za-z])|(?<=\\n))"
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_HEX = (
    rf"{_ID_BOUNDARY}(?<!\d\.)(?:(?=\d*[a-f])[0-9a-f]{{16,}}|(?<=Id\":\")\d{{16}})(?![0-9A-Za-z])"
)
_ISO = r"(?P<iso>\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d)(?:\.(?P<fraction>\d+))?"
_EPOCH = r"(?<![0-9A-Za-z-])(?P<epoch>\d{10}(?:\d{3}){0,3})(?:\.(?P<decimals>\d+))?(?![0-9A-Za-z-])"
_TIME = re.compile(f"{_ISO}|{_EPOCH}")


def normalise(files: dict[str, str], patterns: tuple[str, ...], now: float) -> dict[str, str]:
    """Names and contents are treated as one text, because each refers to the other."""
    text = "\0".join(part for pair in files.items() for part in pair)
    parts = _replace_timestamps(_replace_ids(text, patterns), now).split("\0")
    return dict(zip(parts[::2], parts[1::2], strict=True))


def compute_fingerprint(files: dict[str, str]) -> list[str]:
    """Return a fingerprint of `files` that ignores differences caused by thread scheduling."""
    # A measurement that happens to be round has another type, and a long one another unit.
    text = "\n".join([*files, *files.values()]).replace('"doubleValue":1.0', '"intValue":1')
    lines = text.replace("Duration: 1s", "Duration: 1ms").splitlines()
    return sorted(re.sub(rf"{_UUID}|{_ISO}|[0-9a-f]{{6,}}(\.\d+)?", "", line) for line in lines)


def _replace_ids(text: str, patterns: tuple[str, ...]) -> str:
    # A harness may sort by its own ids, so number those in sorted order.
    for pattern in patterns:
        for rank, original_id in enumerate(sorted(set(re.findall(pattern, text))), 1):
            sequential_id = (
                _format_sequential_id(rank, original_id)
                if len(original_id) > _MAX_NAME_LENGTH
                else f"a{rank:07x}"
            )
            text = re.sub(rf"{_ID_BOUNDARY}{re.escape(original_id)}\b", sequential_id, text)

    numbers: dict[str, int] = {}

    def replace_match(match: re.Match) -> str:
        if match[0].startswith(("00000000", "a0000")) and "-" not in match[0]:
            return match[0]
        number = numbers.setdefault(match[0].replace("-", ""), len(numbers) + 1)
        if "-" in match[0]:
            return f"a{number:07x}-0000-4000-8000-{number:012x}"
        return _format_sequential_id(number, match[0])

    uuids = re.findall(_UUID, text)
    text = re.sub(f"{_UUID}|{_HEX}", replace_match, text)
    for uuid in dict.fromkeys(uuids):
        # Some file names hold only the start of the session's id.
        text = text.replace(f"-{uuid[:8]}.", f"-a{numbers[uuid.replace('-', '')]:07x}.")
    return text


def _format_sequential_id(number: int, original: str) -> str:
    return f"a{number:0{len(original) - 1}x}"


def _parse_nanoseconds(match: re.Match) -> int:
    if match["iso"]:
        seconds = int(datetime.fromisoformat(match["iso"]).replace(tzinfo=UTC).timestamp())
        return int(Decimal(f"{seconds}.{match['fraction'] or 0}") * _SECOND)
    return int(Decimal(match[0]) * 10 ** (19 - len(match["epoch"])))


def _replace_timestamps(text: str, now: float) -> str:
    all_timestamps = set(map(_parse_nanoseconds, _TIME.finditer(text)))
    timestamps = sorted(
        timestamp for timestamp in all_timestamps if abs(timestamp - now * _SECOND) < _MAX_OFFSET
    )

    def replace_match(match: re.Match) -> str:
        if (timestamp := _parse_nanoseconds(match)) not in timestamps:
            return match[0]
        digits = str(_START + bisect_left(timestamps, timestamp) * _STEP)
        if match["iso"]:
            iso_seconds = datetime.fromtimestamp(int(digits[:10]), UTC).isoformat(match["iso"][10])[
                :19
            ]
            return (
                f"{iso_seconds}.{digits[10:][: len(match['fraction'])]}"
                if match["fraction"]
                else iso_seconds
            )
        size = len(match["epoch"])
        return digits[:size] + (f".{digits[size:][:3]}" if match["decimals"] else "")

    text = _TIME.sub(replace_match, text)
    today = datetime.fromtimestamp(now, UTC)
    text = re.sub(
        rf"(?<={today:%Y-%m-%d}T)\d\d(-\d\d){{1,2}}", lambda m: re.sub(r"\d", "0", m[0]), text
    )
    for date_format in ("%Y-%m-%d", "%Y/%m/%d", "%a %b %d %Y"):
        text = text.replace(
            f"{today:{date_format}}",
            f"{datetime.fromtimestamp(_START // _SECOND, UTC):{date_format}}",
        )
    return text
