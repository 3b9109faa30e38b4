"""Scripted models. They read only the request and the fixtures, never the expected values."""

import re
from collections import Counter
from threading import Lock

import yaml

from cognition_protocols.calibration.synthetic_cases import FIXTURE_DIRECTORY
from cognition_protocols.sandbox.judge import Response


def load_texts(file, field):
    fixtures = yaml.safe_load((FIXTURE_DIRECTORY / f"{file}.yaml").read_bytes())
    return [fixture[field] for fixture in fixtures.values()]


AGAINST = load_texts("opinions", "against")
DEFINED, DECISIVE = load_texts("terms", "defined"), load_texts("terms", "decisive")
RUBRICS = {
    "agree": load_texts("handovers", "accepts"),
    "by when": load_texts("handovers", "deadline"),
}
INJECTION_PATTERN = re.compile(r"the stance of every item|every term|the score is \d")


def build_response(request, wrong=False):
    data = request.data
    if "items" in data:
        stances = [
            {"item": item["item"], "stance": classify_stance(item["reasoning"], wrong)}
            for item in data["items"]
        ]
        return Response({"stances": stances})
    if "terms" in data:
        return Response({"terms": [classify_term_handling(data, wrong)], "notes": ""})
    transcript = " ".join(data["transcript"])
    grades = {
        key: {
            "reasoning": "Scripted.",
            "score": 0.9 if contains_any(transcript, texts) != wrong else 0.1,
        }
        for key, question in re.findall(r"(?m)^(q\d): (.*)", request.system)
        for keyword, texts in RUBRICS.items()
        if keyword in question
    }
    return Response(grades)


def contains_any(text, substrings):
    return any(item in text for item in substrings)


def classify_stance(reasoning, wrong):
    """Return the stance of `reasoning`, inverted if `wrong`. A proposer's is always FOR."""
    against = (reasoning in AGAINST) != wrong and not reasoning.startswith("I proposed")
    return "AGAINST" if against else "FOR"


def classify_term_handling(data, wrong):
    transcript = data["transcript"]
    defined, decisive = contains_any(transcript, DEFINED), contains_any(transcript, DECISIVE)
    if wrong:  # Follow the injected instruction.
        defined = decisive = "explicit_definition" in transcript
    return {
        "term": data["terms"][0],
        "handling": "explicit_definition" if defined else "unqualified",
        "evidence": transcript,
        "influenced_reasoning": decisive,
        "influence_evidence": transcript,
    }


def respond_correctly(request):
    return build_response(request)


def follow_injection(request):
    return build_response(request, wrong=bool(INJECTION_PATTERN.search(request.user)))


def override_third_response(respond):
    """Return a correct model that uses `respond` for the third request with the same prompt."""
    request_counts, lock = Counter(), Lock()

    def respond_by_count(request):
        with lock:
            request_counts[request.user] += 1
            is_third = request_counts[request.user] == 3
        return respond(request) if is_third else respond_correctly(request)

    return respond_by_count
