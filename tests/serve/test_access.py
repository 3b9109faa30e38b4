import time

import pytest

from cognition_protocols.base.errors import InputError
from cognition_protocols.queries.watched_files import WatchedFiles
from cognition_protocols.serve import auth
from cognition_protocols.serve.server import Server
from cognition_protocols.serve.settings import ServeSettings
from tests.support.command import EXAMPLES
from tests.support.http_server import get_problem_detail

TOKEN = "made-up-token"
ENDPOINTS = [
    ("GET", "/"),
    ("GET", "/page/overview"),
    ("GET", "/api/v1/sessions"),
    ("GET", "/api/v1/sessions/no-agreement/timeline"),
    ("GET", "/openapi.json"),
    ("GET", "/a-route-that-is-added-later"),
    ("POST", "/mcp"),
    ("POST", "/a2a"),
]
METRICS_PATH = "/api/v1/metrics"
HTML_HEADERS = {"Accept": "text/html"}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example.com"])
def test_a_non_loopback_address_needs_a_token_or_a_proxy(host):
    with pytest.raises(InputError, match=r"SERVE_TOKEN, or --behind-proxy"):
        ServeSettings.load(serve_host=host)
    assert ServeSettings.load(serve_host=host, serve_token=TOKEN)
    assert ServeSettings.load(serve_host=host, serve_behind_proxy=True)


def test_no_auth_is_refused_beyond_loopback_and_with_a_token():
    with pytest.raises(InputError, match="--no-auth needs a loopback address"):
        ServeSettings.load(serve_host="0.0.0.0", serve_auth=False, serve_behind_proxy=True)
    with pytest.raises(InputError, match="--no-auth conflicts"):
        ServeSettings.load(serve_token=TOKEN, serve_auth=False)


def test_every_endpoint_needs_a_token_by_default(serve, tmp_path):
    server = serve(tmp_path, serve_auth=True)
    for method, path in ENDPOINTS:
        assert get_problem_detail(server.request(method, path), 401)
    for invalid_token in ("", "wrong", "é"):
        assert "set-cookie" not in server.get("/", params={"token": invalid_token}).headers
    assert server.json("/.well-known/agent-card.json")["securitySchemes"]


def test_a_blank_token_and_a_port_in_use_are_refused(served_files, tmp_path):
    with pytest.raises(InputError, match="not blank"):
        ServeSettings.load(serve_token=" \n")
    settings = ServeSettings.load(serve_port=served_files.base_url.port)
    with pytest.raises(InputError, match="in use"):
        Server(WatchedFiles(tmp_path), settings)


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.com"},
        {"Host": "localhost.example.com:8484"},
        {"Host": "127.0.0.1.example.com"},
        {"Host": "example.com", "Origin": "http://example.com", "Sec-Fetch-Site": "same-origin"},
        {"Origin": "https://example.com"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"},
    ],
    ids=str,
)
def test_cross_site_requests_are_rejected_on_every_endpoint(served_files, headers):
    for method, path in ENDPOINTS:
        assert get_problem_detail(served_files.request(method, path, headers=headers), 403)
    assert served_files.get("/healthz", headers=headers).status_code == 200


def test_loopback_hosts_and_top_level_navigation_are_allowed(served_files):
    for headers in [
        {"Host": "LOCALHOST:9"},
        {"Host": "[::1]"},
        {"Host": "[::1]:9", "Origin": "http://[::1]:9"},
        {"Origin": served_files.url},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
    ]:
        response = served_files.get(METRICS_PATH, headers=headers)
        assert response.status_code == 200, headers
    assert "unsafe" not in response.headers["content-security-policy"]
    assert "access-control-allow-origin" not in response.headers


def test_the_proxy_host_is_allowed(serve, tmp_path):
    def get_status(server, **headers):
        return server.get(METRICS_PATH, headers=headers).status_code

    any_host_server = serve(tmp_path, serve_behind_proxy=True)
    assert get_status(any_host_server, host="a.example.com", origin="https://a.example.com") == 200
    assert get_status(any_host_server, host="a.example.com", origin="https://b.example.com") == 403
    fixed_host_server = serve(
        tmp_path, serve_behind_proxy=True, serve_url="https://a.example.com/protocols"
    )
    assert get_status(fixed_host_server, host="a.example.com:443") == 200
    assert get_status(fixed_host_server, origin="https://a.example.com") == 200
    assert get_status(fixed_host_server, host="b.example.com") == 403


def test_every_endpoint_except_probes_and_the_card_needs_the_token(serve, tmp_path):
    server = serve(tmp_path, serve_token=f"{TOKEN}\n")
    for authorization in ("", "Bearer", "Bearer wrong", f"Basic {TOKEN}", f"Bearer {TOKEN}x"):
        for method, path in ENDPOINTS:
            response = server.request(method, path, headers={"Authorization": authorization})
            assert TOKEN not in get_problem_detail(response, 401)
            assert response.headers["www-authenticate"] == "Bearer"
    assert get_problem_detail(server.get(METRICS_PATH, params={"token": TOKEN}), 401)
    assert get_problem_detail(server.get("/healthz/%2E%2E/api/v1/metrics"), 401)
    assert server.get("/healthz").status_code == 200
    assert server.json("/.well-known/agent-card.json")["securitySchemes"]
    server.headers["Authorization"] = f"bearer {TOKEN}"
    assert server.json("/openapi.json")["security"]


def test_a_sign_in_cookie_is_read_only_and_ends_on_expiry_or_token_rotation(
    serve, tmp_path, monkeypatch
):
    def submit_token(token):
        return server.post("/", data={"token": token}, headers=HTML_HEADERS)

    file = tmp_path / ".token"
    server = serve(tmp_path, serve_token_file=file)
    assert "no token yet" in get_problem_detail(submit_token(""), 401)
    file.write_text(f"{TOKEN} &=\n")
    assert 'type="password"' in server.get("/", headers=HTML_HEADERS).text
    for invalid_token in ("", TOKEN, "é", "x" * 20_000):
        assert (submit_token(invalid_token).status_code, len(server.cookies)) == (401, 0)

    cookie = submit_token(f"{TOKEN} &=").headers["set-cookie"]
    assert "HttpOnly" in cookie
    assert TOKEN not in cookie
    assert server.json(METRICS_PATH)
    assert get_problem_detail(server.post("/a2a"), 401)
    ((name, value),) = server.cookies.items()
    assert get_problem_detail(server.get(METRICS_PATH, headers={"Cookie": f"{name}=9{value}"}), 401)
    with monkeypatch.context() as patch:
        expiry_time = time.time() + auth.COOKIE_MAX_AGE_SECONDS
        patch.setattr(time, "time", lambda: expiry_time)
        assert get_problem_detail(
            server.get(METRICS_PATH, headers={"Cookie": f"{name}={value}"}), 401
        )
    file.write_text("another")
    assert get_problem_detail(server.get(METRICS_PATH, headers={"Cookie": f"{name}={value}"}), 401)


def test_sign_in_redirects_to_the_requested_view(browser, serve):
    server = serve(EXAMPLES / "no-agreement.json", serve_token=TOKEN)
    url_with_fragment, request_urls, console_messages = (
        f"{server.url}/#/sessions/no-agreement",
        [],
        [],
    )
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(120_000)
        page.on("request", lambda request: request_urls.append(request.url))
        page.on("console", lambda message: console_messages.append(message.text))
        page.goto(url_with_fragment)
        page.get_by_label("Token").fill(TOKEN)
        page.keyboard.press("Enter")
        page.locator("#session").get_by_text("CONCORD").first.wait_for()
        assert (page.url, page.evaluate("document.cookie")) == (url_with_fragment, "")
    assert not [url for url in request_urls if TOKEN in url]
    assert [line for line in console_messages if "Content Security Policy" in line] == []


def test_the_sign_in_link_opens_the_page_and_removes_the_token_from_the_url(browser, serve):
    server = serve(EXAMPLES / "no-agreement.json", serve_token=TOKEN)
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(120_000)
        page.goto(auth.format_link(server.url, TOKEN) + "#/sessions/no-agreement")
        page.locator("#session").get_by_text("CONCORD").first.wait_for()
        assert page.url == f"{server.url}/#/sessions/no-agreement"
