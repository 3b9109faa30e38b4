import pytest

from cognition_protocols.protocols.accord.contract import ContractFindings, validate_contract
from tests.support.accord import make_agreed_term, make_contract, make_flagged_term, make_objective

LAG = make_flagged_term("lag", api="milliseconds", db="rows behind")


def build_atom(id="s1", text="orders go through", support=2):
    return {"id": id, "text": text, "support": support}


def build_contract_with_objective(**changes):
    return make_contract(verifiable_objective=make_objective(**changes))


@pytest.mark.parametrize(
    "valid_contract",
    [
        make_contract(),
        make_contract(roster=[" api ", {"identity": " ", "name": "db"}]),
        make_contract(
            make_agreed_term("lag"), flagged_items=[{"kind": "unverified_reply", "agent": "db"}]
        ),
        make_contract(problem_frame=[build_atom(f"s{n}", support=1) for n in (1, 2, 3)]),
        build_contract_with_objective(owners=None, uncovered=None, checks=None),
        build_contract_with_objective(
            owners={"orders go through": "db", "orders go": "db", "orders go through now": "db"}
        ),
    ],
)
def test_valid_contracts_have_no_findings(valid_contract):
    assert validate_contract(valid_contract) == ContractFindings()


@pytest.mark.parametrize(
    ("invalid_contract", "error"),
    [
        (make_contract(Roster=[], glossary=None), "keys of an older format: Roster"),
        (make_contract(status="DRAFT"), "status is not INTENT-LOCKED"),
        (make_contract(roster={}), "roster is not a list"),
        (make_contract(roster=["api", "db", "api"]), "the roster repeats 'api'"),
        (make_contract(roster=["api", "db", {}]), "roster[2] names nobody"),
        (make_contract(problem_frame=[build_atom(), "s2"]), "problem_frame[1] is not an object"),
        (make_contract(problem_frame=[build_atom(text=" ")]), "problem_frame[0] has no text"),
        (make_contract(problem_frame=[build_atom(support=True)]), "as its support"),
        (make_contract(problem_frame=[build_atom(support=0)]), "as its support"),
        (make_contract(problem_frame=[build_atom(), build_atom()]), "repeats the id 's1'"),
        (make_contract(glossary=[], flagged_items=[]), "the glossary has no terms"),
        (
            make_contract(make_agreed_term("lag"), make_agreed_term("lag")),
            "the glossary repeats 'lag'",
        ),
        (make_contract(make_agreed_term("lag"), {}), "glossary[1] has no term"),
        (make_contract({"term": "lag", "status": "open"}), "neither agreed nor flagged"),
        (
            make_contract(make_agreed_term("lag") | {"definition": ""}),
            "agreed term 'lag' has no definition",
        ),
        (
            make_contract(make_agreed_term("lag") | {"variants": []}, flagged_items=[]),
            "has variants",
        ),
        (make_contract(LAG | {"definition": "x"}), "has a definition of its own"),
        (make_contract(make_flagged_term("lag")), "flagged term 'lag' has no variants"),
        (
            make_contract(make_flagged_term("lag", api="ms", db="")),
            "without an agent or a definition",
        ),
        (
            make_contract(make_flagged_term("lag", api="ms", dba="rows")),
            "'dba', who is not in the roster",
        ),
        (
            make_contract(verifiable_objective={"owners": {}, "checks": None}),
            "uncovered is missing",
        ),
        (build_contract_with_objective(owners=[]), "owners is not an object"),
        (build_contract_with_objective(owners={"s1": 7}), "the owner of 's1' is not a name"),
        (
            build_contract_with_objective(owners={"s1": "web"}),
            "'web' owns 's1' but is not in the roster",
        ),
        (build_contract_with_objective(uncovered=[7]), "uncovered[0] is not text"),
        (
            build_contract_with_objective(uncovered=["s1"]),
            "verifiable_objective.uncovered disagree on 's1'",
        ),
        (
            build_contract_with_objective(checks=[{"atom": "s1"}]),
            "checks[0] needs an atom and a criterion",
        ),
        (make_contract(flagged_items=[]), "flagged terms disagree on 'lag'"),
        (make_contract(flagged_items=[{"kind": "other"}]), "an entry that is not a string"),
    ],
)
def test_each_rule_violation_gives_one_specific_error(invalid_contract, error):
    (message,) = validate_contract(invalid_contract).errors
    assert error in message


@pytest.mark.parametrize(
    ("weak_contract", "warning"),
    [
        (make_contract(extra=1), "unknown key 'extra'"),
        (make_contract(roster=[]), "the roster has no names"),
        (
            make_contract(problem_frame=[build_atom(f"s{n}", support=1) for n in range(4)]),
            "one agent only",
        ),
        (make_contract(make_flagged_term("lag", api="ms")), "only one variant"),
        (
            build_contract_with_objective(owners={"the manifest": "api", "the budget": "db"}),
            "owners names 'the manifest'",
        ),
        (
            build_contract_with_objective(owners={"orders": "api"})
            | {"problem_frame": [build_atom(), build_atom("s2", "orders ship")]},
            "owners names 'orders'",
        ),
        (build_contract_with_objective(checks=[]), "checks is empty"),
    ],
)
def test_each_weakness_gives_one_warning(weak_contract, warning):
    findings = validate_contract(weak_contract)
    (message,) = findings.warnings
    assert warning in message
    assert not findings.errors
