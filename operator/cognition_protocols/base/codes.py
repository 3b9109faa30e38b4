"""Stable codes of warnings and skip reasons. Programs read the code, and people read the text.

Codes are stored and appear in JSON, so they are only ever added. The manual lists them.
"""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import ValidatorFunctionWrapHandler, WrapValidator

type WarningCode = Literal[
    "AttributesDropped",
    "CacheUsageMissing",
    "CallsDeleted",
    "CallsMayRepeat",
    "CallsMissing",
    "CensoringBias",
    "ContentExpired",
    "ContentMissing",
    "ContentTruncated",
    "CostTooLow",
    "CostUnknown",
    "DirectionUnknown",
    "EarlierResults",
    "ExpressionFailed",
    "FileTruncated",
    "FilterMismatch",
    "HistoryIncomplete",
    "LabelDropped",
    "ListingUnknown",
    "MixedLabels",
    "NoDetectors",
    "NotEvaluated",
    "OnlyModelCalls",
    "Other",
    "PromptsMissing",
    "ProtocolChanged",
    "ReadError",
    "ScoreDropped",
    "SecretsMasked",
    "SessionForked",
    "SessionLive",
    "SessionSplit",
    "SessionsExcluded",
    "SkillsUnknown",
    "SpansUnrecognized",
    "Stale",
    "SystemPromptMissing",
    "TimesInvalid",
    "TokensMissing",
    "TokensUncertain",
    "ToolArgumentsMissing",
    "UnevenMissingValues",
    "UseUncertain",
]
type SkipCode = Literal[
    "ContentExpired",
    "InitiatorMissing",
    "JudgeDisabled",
    "JudgeNotConfigured",
    "LimitExceeded",
    "NotApplicable",
    "NotRecorded",
    "Other",
    "RunNotStarted",
    "RunUnfinished",
    "RunUnreadable",
    "TimesMissing",
    "TokensMissing",
]


class CodedWarning(str):
    """The text of a warning, with its code. It is a ``str`` because ``warnings`` lists strings.

    String operations return a plain ``str``. Use ``replace_text`` to keep the code.
    """

    code: str

    def __new__(cls, code: WarningCode, text: str) -> Self:
        warning = super().__new__(cls, text)
        warning.code = code
        return warning

    def __reduce__(self) -> tuple[type[Self], tuple[str, str]]:
        return type(self), (self.code, str(self))


def get_code(warning: str) -> WarningCode:
    """Return the code of ``warning``, or ``Other`` for a plain string, such as a plugin's."""
    return getattr(warning, "code", "Other")


def list_codes(warnings: Iterable[str]) -> list[str]:
    return [get_code(warning) for warning in warnings]


def has_code(warnings: Iterable[str], *codes: WarningCode) -> bool:
    return any(get_code(warning) in codes for warning in warnings)


def replace_text(warning: str, text: str) -> CodedWarning:
    """Return a warning with ``text`` and the code of ``warning``."""
    return CodedWarning(get_code(warning), text)


def restore_codes(texts: Sequence[str], codes: Sequence[Any] | None) -> list[str]:
    """Join stored ``texts`` and ``codes``. Without a code for each text, return the texts."""
    if codes is None or len(codes) != len(texts):
        return list(texts)
    return list(map(CodedWarning, codes, texts, strict=True))


def restore_record_codes(data: Any) -> Any:
    """Attach the ``warningCodes`` of a record's input to its ``warnings`` and ``caveats``."""
    texts = data.get("warnings") if isinstance(data, dict) else None
    if not (texts and isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
        return data
    restored = {"warnings": restore_codes(texts, data.get("warningCodes"))}
    if caveats := data.get("caveats"):
        restored["caveats"] = copy_codes(restored["warnings"], caveats)
    return data | restored


def copy_codes(warnings: Iterable[str], texts: Iterable[str]) -> list[str]:
    """Return ``texts``, each with the code of the equal item of ``warnings``."""
    by_text = {warning: warning for warning in warnings}
    return [by_text.get(text, text) for text in texts]


def _keep_code(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    return value if isinstance(value, CodedWarning) else validate(value)


#: The type of a warning in a record. pydantic would convert a subclass of ``str`` to ``str``.
WarningText = Annotated[str, WrapValidator(_keep_code)]
