"""All credentials here are made up, and assembled at run time so that scanners ignore the file."""

import base64
import hashlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cognition_protocols.base.masking import PLACEHOLDER, UNHASHED_PLACEHOLDER, mask_text
from cognition_protocols.base.settings import MIB
from cognition_protocols.session import parse_context, to_context
from cognition_protocols.session.masking import mask_session

RANDOM = base64.b64encode(hashlib.shake_128(b"made up").digest(150), b"aZ").decode()
API_KEY = "sk-" + "ant-api03-" + RANDOM[:60]
PEM_HEADER, PEM_FOOTER = (f"-----{side} RSA PRIVATE KEY-----" for side in ("BEGIN", "END"))
PEM_BODY = f"{RANDOM[:64]}\n{RANDOM[64:128]}"

#: The text before the secret, the secret, and the text after it.
SECRETS = [
    ("my key:\n", API_KEY, "\nthanks"),
    ("\x1b[32m", "ghp" + "_" + RANDOM[:36], "\x1b[0m"),
    ("é“", "AKIA" + "IOSFODNN7EXAMPLE", "”"),
    ("?q=a%20", "hf" + "_" + RANDOM[:34], "&b=1"),
    ("aws_secret_access_key = ", RANDOM[:20] + "/" + RANDOM[20:39], "\n"),
    ("-H 'Authorization: Bearer ", RANDOM[:30], "' next"),
    ("Bearer\t", RANDOM[:30], ""),
    ("1\n", "AKIA" + "IOSFODNN7EXAMPLE", "\n2"),
    ("", f"{PEM_HEADER}\n  2→{RANDOM[:64]}", ""),
    ("Authorization: Basic ", "dXNlcjpwYXNz", "\n"),
    ('{"api_key": "', "0123456789abcdef0123456789abcdef", '", "n": 1}'),
    ("{'password': '", "letmein", "'}"),
    ("connect(password=", "hunter22", ", port=1)"),
    ("DB_PASSWORD=", "letmein", "\nPORT=1"),
    ("postgres://app:", "hunter2", "@db:5432/app"),
    ("redis://:", "p@ss:wörd", "@cache/0 a@b"),
    ("$ cat id_rsa\n", f"{PEM_HEADER}\n{PEM_BODY}\n{PEM_FOOTER}", "\n$"),
    ("$ head id_rsa\n", f"{PEM_HEADER}\n{PEM_BODY}", "... (truncated)"),
    ("client-key-data: ", base64.b64encode(f"{PEM_HEADER}\n{PEM_BODY}".encode()).decode(), "\n"),
    ("aws_secret_access_key = ", "/" + RANDOM[:39], "\n"),
    ("SECRET_KEY = '", f"django-{RANDOM[:9]}(x$#&{RANDOM[9:40]}", "'"),
    ('DB_PASSWORD="', "p(s;s{w0rd!", '"'),
    ("  POSTGRES_PASSWORD: ", "letmein", "\n"),
    ("DB_PASS=", "hunter22", "\n"),
    ("<password>", "hunter22", "</password>"),
    ("curl -s -u admin:", "hunter22", " localhost"),
    ("postgres://app:", "hun/ter2", "@db/app"),
    ("?url=https%3A%2F%2Fapp%3A", "hunter2", "%40host"),
    ("git clone https://", RANDOM[:40], "@host/a.git"),
    ("AZURE_OPENAI_KEY=", RANDOM[:32], "\n"),
    ("AccountName=a;AccountKey=", RANDOM[:86] + "==", ";EndpointSuffix=b"),
    ("https://host/blob?sv=1&sig=", RANDOM[:43] + "%3D", "&sp=r"),
    ("deploy --api-key ", RANDOM[:32], " --yes"),
    ('os.environ["API_KEY"] = "', RANDOM[:32], '"'),
    ('api_key: str = "', RANDOM[:32], '"'),
    ('apiKey := "', RANDOM[:32], '"'),
    ("- name: API_TOKEN\n  value: ", RANDOM[:32], "\n"),
    ('{"name": "API_KEY", "value": "', RANDOM[:32], '"}'),
    ("Cookie: theme=dark; sessionid=", RANDOM[:32], "; a=b"),
    ("My API key is ", RANDOM[:32], "."),
    ("use ", "GOCSPX" + "-" + RANDOM[:28], " here"),
    ("use ", "dckr" + "_pat_" + RANDOM[:27], " here"),
]
NOT_SECRETS = [
    "token = tokenizer.next_token(text)",
    "api_key=os.environ['OPENAI_API_KEY']",
    "self.api_key = settings.openai_api_key",
    "password: string",
    "password = password_hash",
    "password: Uint8Array, DB_PASSWORD: string, DB_PASSWORD: process.env.PASSWORD",
    '{"password": "required", "TESTS_PASS": 1.5e10, "secret": "{{secrets.key1}}"}',
    "uses: docker://node:20@sha256:0a1b2c redis://cache:6379/a@b",
    f"CACHE_KEY={RANDOM[:32]} PUBLIC_KEY={RANDOM[:32]} SSH_KEY=/home/user1/a2/b3/c4/id_ed25519",
    json.dumps({"key": RANDOM[:32], "signature": RANDOM[:64]}),
    "the token is internationalization_settings, OLD_PWD=/home/user1",
    base64.b64encode(b"-----BEGIN CERTIFICATE-----" + PEM_BODY.encode()).decode(),
    '{"max_token": 1000000, "token":123456,"secret":false,"x":1.5e10}',
    '{"url":"http://host:80","email":"a@example.com"}',
    "http://localhost:8080?email=a@example.com",
    "postgres://app:${PASSWORD}@db https://user:<password>@host",
    "export GITHUB_TOKEN=$GITHUB_TOKEN_FILE",
    "secret_name: prod-db-1, token_file=/run/secrets/token1",
    "Enter password:\nstep12 failed",
    "task-admin-dashboard-refactoring-plan",
    "Bearer authentication needs basic understanding",
    f"{PEM_HEADER}\n...\n{PEM_FOOTER}",
    json.dumps([{"header": PEM_HEADER, "call_id": RANDOM[:32]}, {"footer": PEM_FOOTER}]),
    "commit 69b56d7c0a1b2c3d4e5f60718293a4b5c6d7e8f9 \\n \\u00e9 \ud83d \\",
]


def encode_json(text, depth):
    for _ in range(depth):
        text = json.dumps({"content": text})
    return text


@pytest.mark.parametrize(("before", "secret", "after"), SECRETS, ids=range(len(SECRETS)))
def test_only_the_secret_is_replaced_at_every_depth_of_json_encoding(before, secret, after):
    masked = mask_text(before + secret + after)
    assert PLACEHOLDER.sub("#", masked) == f"{before}#{after}"
    assert mask_text(masked) == masked
    for depth in (1, 2, 3):
        assert mask_text(encode_json(before + secret + after, depth)) == encode_json(masked, depth)


@pytest.mark.parametrize("text", NOT_SECRETS, ids=range(len(NOT_SECRETS)))
def test_text_without_a_secret_is_unchanged(text):
    for depth in range(3):
        assert mask_text(encode_json(text, depth)) == encode_json(text, depth)


def test_a_key_has_one_placeholder_in_every_context_and_another_key_has_another():
    texts = [API_KEY, f"API_KEY={API_KEY}", f"Bearer {API_KEY}.", f"https://x:{API_KEY}@host"]
    assert len({PLACEHOLDER.search(mask_text(text))[0] for text in texts}) == 1
    assert mask_text(API_KEY) != mask_text(API_KEY + "x")


@pytest.mark.parametrize("password", ["hunter2", "Summer2026!", "CorrectHorseBatteryStaple1"])
def test_the_placeholder_of_a_guessable_password_does_not_depend_on_it(password):
    assert mask_text(f"amqp://app:{password}@host") == f"amqp://app:{UNHASHED_PLACEHOLDER}@host"


def test_a_secret_across_two_prefilter_windows_is_found():
    padding = " " * (MIB - 10)
    assert mask_text(padding + API_KEY).lstrip() == mask_text(API_KEY) != API_KEY


def test_optional_json_escapes_do_not_hide_a_secret():
    text = r'"pg:\/\/app:hunter2\u0040db"'
    assert json.loads(mask_text(text)) == f"pg://app:{UNHASHED_PLACEHOLDER}@db"


def test_a_private_key_in_a_list_of_lines_keeps_the_list():
    lines = json.loads(mask_text(json.dumps([PEM_HEADER, *PEM_BODY.split(), PEM_FOOTER])))
    assert [PLACEHOLDER.sub("#", line) for line in lines] == [PEM_HEADER, "#", "#", PEM_FOOTER]


FRAGMENTS = ["password", "token", "=", ":", '"', "\\", "\n", "n", "u0041", "é", "@", "a://b:", ","]
FRAGMENTS += ["Bearer ", "abc123", API_KEY, PEM_HEADER, PEM_BODY, PEM_FOOTER]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join)
VALUES = st.recursive(
    TEXTS | st.floats(allow_nan=False, allow_infinity=False) | st.booleans() | st.none(),
    lambda values: st.lists(values, max_size=4) | st.dictionaries(TEXTS, values, max_size=4),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(VALUES)
def test_valid_json_stays_valid(value):
    masked = mask_text(json.dumps(value, separators=(",", ":")))
    assert type(json.loads(masked)) is type(value)


def make_session():
    call = {"toolArguments": {"url": "pg://a:hunter2@db pg://b:hunter3@db"}, "toolOutput": API_KEY}
    call["headers"] = {"x-api-key": RANDOM[:32]}
    context = {"session_id": "s", "tool_spans": [call, call], "input_text": API_KEY}
    return parse_context(context | {"resource": {"process.command_line": f"run --key {API_KEY}"}})


def test_a_session_is_masked_everywhere_and_counts_each_secret_once():
    session = make_session()
    assert "hunter2" in session.tool_calls[0].arguments["url"]
    mask_session(mask_session(session))
    visible = json.dumps([to_context(session), session.tool_calls[0].arguments])
    assert "hunter" not in visible
    assert RANDOM[:20] not in visible
    assert session.warnings == ["4 secrets were masked"]


def test_the_names_of_agents_tools_and_models_are_masked():
    context = {
        "session_id": "s",
        "llm_spans": [{"modelName": API_KEY, "agentName": f"lead {API_KEY}"}],
        "tool_spans": [{"toolName": f"GET /search?key={API_KEY}"}],
    }
    session = mask_session(parse_context(context))
    names = [*session.agents, session.llm_calls[0].model, session.tool_calls[0].name]
    assert [PLACEHOLDER.sub("#", name) for name in names] == ["lead #", "#", "GET /search?key=#"]


def test_masking_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("COGNITION_PROTOCOLS_MASK_SECRETS", "false")
    session = mask_session(make_session())
    assert (session.tool_calls[0].output, session.warnings) == (API_KEY, [])
