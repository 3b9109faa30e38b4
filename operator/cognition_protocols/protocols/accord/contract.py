"""Validation of an intent contract. Errors make a contract invalid; warnings do not."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeGuard

from msgspec import Struct, field

from cognition_protocols.base.formatting import quote_text

Contract = dict[str, Any]

_STATUS = "INTENT-LOCKED"
_SECTION_TYPES = {
    "roster": list,
    "problem_frame": list,
    "glossary": list,
    "verifiable_objective": dict,
    "flagged_items": list,
}
_LEGACY_KEYS = ("Roster", "Frame", "Glossary", "VerifiableObjective", "flagged")
_NAME_KEYS = ("identity", "agent", "name", "id")
# Up to this size, it is plausible that every atom of a frame has a support of 1.
_SMALL_FRAME_SIZE = 3


class ContractFindings(Struct):
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: By error: the key or value of the contract that it is about.
    subjects: dict[str, str] = field(default_factory=dict)

    def add_error(self, subject: str, message: str) -> None:
        self.errors.append(message)
        self.subjects[message] = subject


def is_contract(value: Any) -> TypeGuard[Contract]:
    return isinstance(value, dict) and value.get("status") == _STATUS


def get_text_field(entry: Any, key: str) -> str:
    """Return the stripped string ``entry[key]``, or "" if it is absent or not a string."""
    return _strip_string(entry.get(key)) if isinstance(entry, dict) else ""


def get_list_field(entry: Any, key: str) -> list[Any]:
    value = entry.get(key) if isinstance(entry, dict) else None
    return value if isinstance(value, list) else []


def validate_contract(contract: Contract) -> ContractFindings:
    findings = ContractFindings()
    if legacy := [key for key in _LEGACY_KEYS if key in contract]:
        message = f"the contract has keys of an older format: {', '.join(legacy)}"
        findings.add_error(legacy[0], message)
        return findings
    _check_keys(contract, findings)
    roster = _check_roster(contract, findings)
    atoms = _check_frame(get_list_field(contract, "problem_frame"), findings)
    flagged = _check_glossary(get_list_field(contract, "glossary"), roster, findings)
    objective = contract.get("verifiable_objective")
    if isinstance(objective, dict):
        _check_objective(objective, roster, findings)
        if atoms:
            _check_references(objective, atoms, findings)
    uncovered = set(map(_strip_string, get_list_field(objective, "uncovered"))) - {""}
    _check_flags(get_list_field(contract, "flagged_items"), flagged, uncovered, findings)
    return findings


def _strip_string(value: Any) -> str:
    return value.strip() if isinstance(value, str) else ""


def _check_duplicates(names: Iterable[str], prefix: str, findings: ContractFindings) -> None:
    for name, count in Counter(names).items():
        if name and count > 1:
            findings.add_error(name, f"{prefix} {quote_text(name)}")


def _check_keys(contract: Contract, findings: ContractFindings) -> None:
    if not is_contract(contract):
        findings.add_error("status", f"status is not {_STATUS}")
    for key, kind in _SECTION_TYPES.items():
        if key not in contract:
            findings.add_error(key, f"{key} is missing")
        elif not isinstance(contract[key], kind):
            findings.add_error(key, f"{key} is not {'a list' if kind is list else 'an object'}")
    findings.warnings += [
        f"unknown key {quote_text(key)}"
        for key in contract
        if key != "status" and key not in _SECTION_TYPES
    ]


def _check_roster(contract: Contract, findings: ContractFindings) -> set[str]:
    names = [
        _strip_string(entry)
        or next(filter(None, (get_text_field(entry, key) for key in _NAME_KEYS)), "")
        for entry in get_list_field(contract, "roster")
    ]
    for index, name in enumerate(names):
        if not name:
            findings.add_error("roster", f"roster[{index}] names nobody")
    _check_duplicates(names, "the roster repeats", findings)
    if isinstance(contract.get("roster"), list) and not any(names):
        findings.warnings.append("the roster has no names")
    return set(names) - {""}


def _check_frame(frame: list[Any], findings: ContractFindings) -> list[dict[str, Any]]:
    """Validate ``frame``, and return the atoms that have an id."""
    supports = []
    for index, atom in enumerate(frame):
        location = f"problem_frame[{index}]"
        if not isinstance(atom, dict):
            findings.add_error("problem_frame", f"{location} is not an object")
            continue
        for key in ("id", "text"):
            if not get_text_field(atom, key):
                findings.add_error("problem_frame", f"{location} has no {key}")
        support = atom.get("support")
        if type(support) is int and support >= 1:
            supports.append(support)
        else:
            findings.add_error(
                "problem_frame", f"{location} needs a whole number of 1 or more as its support"
            )
    atoms = [atom for atom in frame if get_text_field(atom, "id")]
    _check_duplicates((atom["id"] for atom in atoms), "the frame repeats the id", findings)
    if not atoms:
        findings.add_error("problem_frame", "the frame has no atoms")
    if len(frame) > _SMALL_FRAME_SIZE and set(supports) == {1}:
        findings.warnings.append(f"each of the frame's {len(frame)} atoms came from one agent only")
    return atoms


def _check_glossary(glossary: list[Any], roster: set[str], findings: ContractFindings) -> set[str]:
    """Validate ``glossary``, and return the flagged terms."""
    terms = [entry["term"] for entry in glossary if get_text_field(entry, "term")]
    if not terms:
        findings.add_error("glossary", "the glossary has no terms")
    _check_duplicates(terms, "the glossary repeats", findings)
    flagged = set()
    for index, entry in enumerate(glossary):
        if not (term := get_text_field(entry, "term")):
            findings.add_error("glossary", f"glossary[{index}] has no term")
        elif entry.get("status") == "agreed":
            if not get_text_field(entry, "definition"):
                findings.add_error(term, f"agreed term {quote_text(term)} has no definition")
            if "variants" in entry:
                findings.add_error(term, f"agreed term {quote_text(term)} has variants")
        elif entry.get("status") == "flagged":
            flagged.add(term)
            _check_variants(entry, term, roster, findings)
        else:
            findings.add_error(term, f"term {quote_text(term)} is neither agreed nor flagged")
    return flagged


def _check_variants(
    entry: dict[str, Any], name: str, roster: set[str], findings: ContractFindings
) -> None:
    term = f"flagged term {quote_text(name)}"
    if "definition" in entry:
        findings.add_error(name, f"{term} has a definition of its own")
    variants = get_list_field(entry, "variants")
    if not variants:
        findings.add_error(name, f"{term} has no variants")
    elif len(variants) == 1:
        findings.warnings.append(f"{term} has only one variant")
    for variant in variants:
        agent = get_text_field(variant, "agent")
        if not agent or not get_text_field(variant, "definition"):
            findings.add_error(name, f"{term} has a variant without an agent or a definition")
        elif roster and agent not in roster:
            findings.add_error(
                name, f"{term} has a variant by {quote_text(agent)}, who is not in the roster"
            )


def _check_objective(
    objective: dict[str, Any], roster: set[str], findings: ContractFindings
) -> None:
    for key, kind in (("owners", dict), ("uncovered", list), ("checks", list)):
        if key not in objective:
            findings.add_error("verifiable_objective", f"verifiable_objective.{key} is missing")
        elif objective[key] is not None and not isinstance(objective[key], kind):
            shape = "a list" if kind is list else "an object"
            findings.add_error("verifiable_objective", f"verifiable_objective.{key} is not {shape}")
    for item, value in _get_owners(objective).items():
        if not (owner := _strip_string(value)):
            findings.add_error(item, f"the owner of {quote_text(item)} is not a name")
        elif roster and owner not in roster:
            findings.add_error(
                owner, f"{quote_text(owner)} owns {quote_text(item)} but is not in the roster"
            )
    uncovered = [_strip_string(item) for item in get_list_field(objective, "uncovered")]
    for index, item in enumerate(uncovered):
        if not item:
            findings.add_error("uncovered", f"uncovered[{index}] is not text")
    _check_duplicates(uncovered, "uncovered repeats", findings)
    for index, check in enumerate(get_list_field(objective, "checks")):
        if not (get_text_field(check, "atom") and get_text_field(check, "criterion")):
            findings.add_error("checks", f"checks[{index}] needs an atom and a criterion")


def _get_owners(objective: dict[str, Any]) -> dict[str, Any]:
    owners = objective.get("owners")
    return owners if isinstance(owners, dict) else {}


def _check_references(
    objective: dict[str, Any], atoms: list[dict[str, Any]], findings: ContractFindings
) -> None:
    frame = _AtomIndex(atoms)
    references = {
        "owners": map(_strip_string, _get_owners(objective)),
        "uncovered": map(_strip_string, get_list_field(objective, "uncovered")),
        "checks": (get_text_field(check, "atom") for check in get_list_field(objective, "checks")),
    }
    for section, names in references.items():
        if unresolved := next((name for name in names if name and not frame.has_match(name)), None):
            findings.warnings.append(
                f"{section} names {quote_text(unresolved)}, which is no atom of the frame"
            )
    if objective.get("checks") == []:
        findings.warnings.append("checks is empty, so nothing tests the objective")


class _AtomIndex:
    """Resolves references to atoms without a linear scan."""

    def __init__(self, atoms: list[dict[str, Any]]) -> None:
        self._ids = {get_text_field(atom, "id") for atom in atoms}
        self._texts = sorted(filter(None, (get_text_field(atom, "text") for atom in atoms)))
        self._counts = Counter(self._texts)
        self._lengths = sorted(set(map(len, self._texts)))

    def has_match(self, name: str) -> bool:
        """Whether ``name`` is an atom's id or text, or a prefix match of exactly one text."""
        if name in self._ids or name in self._counts:
            return True
        index = bisect_left(self._texts, name)
        extension_count = sum(text.startswith(name) for text in self._texts[index : index + 2])
        lengths = self._lengths[: bisect_left(self._lengths, len(name))]
        return extension_count + sum(self._counts[name[:length]] for length in lengths) == 1


def _check_flags(
    items: list[Any], flagged: set[str], uncovered: set[str], findings: ContractFindings
) -> None:
    # The kernel adds objects of this kind to the list, which otherwise holds strings.
    flags = [item for item in items if get_text_field(item, "kind") != "unverified_reply"]
    if not all(isinstance(flag, str) for flag in flags):
        findings.add_error("flagged_items", "flagged_items has an entry that is not a string")
        return
    for prefix, expected, source in (
        ("ambiguous_term:", flagged, "the glossary's flagged terms"),
        ("uncovered_atom:", uncovered, "verifiable_objective.uncovered"),
    ):
        flag_names = {
            flag.removeprefix(prefix).strip() for flag in flags if flag.startswith(prefix)
        }
        if flag_names != expected:
            findings.add_error(
                "flagged_items",
                f"flagged_items and {source} disagree on {quote_text(min(flag_names ^ expected))}",
            )
