import pytest

from cognition_protocols.session import Usage
from tests.traces.builders import build_maslab_event


@pytest.mark.parametrize(("prompt", "expected_prompt"), [(900, 900), (6, 806)])
def test_a_call_keeps_cache_read_and_write_tokens(read_files, prompt, expected_prompt):
    tokens_used = {
        "prompt_tokens": prompt,
        "completion_tokens": 5,
        "cache_read_input_tokens": 500,
        "cache_creation_input_tokens": 300,
    }
    records = [
        build_maslab_event("llm_call_start", "m1", 0),
        build_maslab_event("llm_call_end", "m1", 1, tokens_used=tokens_used),
    ]
    assert read_files(records).only_session.llm_calls[0].usage == Usage(
        expected_prompt, 5, 500, 300
    )
