"""Access control and browser sign-in. The middleware protects every route by default.

A browser exchanges the token, from a link or a form, for a cookie that can read and annotate. It
is an expiry time signed with the token, so every replica can verify it and a new token ends it.
"""

import base64
import hashlib
import hmac
import logging
import time
from urllib.parse import parse_qsl, urlencode, urlsplit

from itsdangerous import BadSignature, Signer
from starlette.datastructures import MutableHeaders
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cognition_protocols.runtime.auth import BearerToken, verify_bearer_token
from cognition_protocols.runtime.retry import OutageLogger
from cognition_protocols.serve.a2a import CARD_PATHS
from cognition_protocols.serve.probes import PROBE_PATHS
from cognition_protocols.serve.requests import ANNOTATIONS_SUFFIX, build_problem_response
from cognition_protocols.serve.settings import ServeSettings, is_loopback

COOKIE_MAX_AGE_SECONDS = 12 * 3600
_SIGN_OUT_PATH = "/sign-out"
_MAX_FORM_BYTES = 16 * 1024
_MAX_PATCH_BYTES = 1024 * 1024
_CHALLENGE = {"WWW-Authenticate": "Bearer"}

_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
main { max-width: 22rem; margin: 15vh auto; padding: 0 1rem }
input, button { box-sizing: border-box; width: 100%; margin: 4px 0; padding: 8px; font: inherit }
"""
# The form has no action, so it posts to the requested URL and the browser returns to that view.
_FORM = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>Sign in</title>
<style>{style}</style>
<main>
<h1>Protocol report</h1>
<form method="post">
<label>Token
<input name="token" type="password" autocomplete="current-password" required autofocus></label>
<button>Sign in</button>
</form>
<p role="alert">{notice}</p>
</main>
"""
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
_FORM_SECURITY_POLICY = (
    f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; img-src data:; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)


def is_signed_in(request: Request, token: bytes) -> bool:
    cookie = request.cookies.get(_get_cookie_name(token), "")
    try:
        expiry_time = int(_create_signer(token).unsign(cookie))
    except BadSignature:
        return False
    is_allowed = request.method in ("GET", "HEAD") or _is_browser_annotation(request)
    return is_allowed and time.time() < expiry_time


def _is_browser_annotation(request: Request) -> bool:
    """Whether ``request`` annotates, and names its origin, which the middleware has checked.

    A form cannot send PATCH, and another site's script would need a CORS grant.
    """
    return (
        request.method == "PATCH"
        and request.scope["path"].endswith(ANNOTATIONS_SUFFIX)
        and "origin" in request.headers
    )


async def handle_unauthenticated(request: Request, token: bytes) -> Response:
    """Respond to a request without credentials: with a 401, or by handling the sign-in form."""
    if request.scope["path"] != "/" or "text/html" not in request.headers.get("accept", ""):
        return build_unauthorized_response(
            "the token is missing or wrong; send it as Authorization: Bearer TOKEN, "
            "or in a browser, load the page again to sign in"
        )
    if request.method != "POST":
        return _render_form("")
    if not hmac.compare_digest(await _read_form_token(request), token):
        return _render_form("That is not this server's token.")
    return _redirect_with_cookie(request, token)


def format_link(url: str, token: str) -> str:
    return f"{url}/?{urlencode({'token': token})}"


def handle_sign_in_link(request: Request, token: bytes) -> Response:
    """Redirect to the page, which removes the token from the address bar.

    With a wrong token no cookie is set, so the page shows the sign-in form.
    """
    if hmac.compare_digest(request.query_params["token"].encode(), token):
        return _redirect_with_cookie(request, token)
    return RedirectResponse("./", 303)


def _redirect_with_cookie(request: Request, token: bytes) -> Response:
    response = RedirectResponse("./", 303)
    response.set_cookie(
        _get_cookie_name(token),
        _create_signer(token).sign(str(int(time.time()) + COOKIE_MAX_AGE_SECONDS)).decode(),
        max_age=COOKIE_MAX_AGE_SECONDS,
        # Defaults to the page's directory, including any path prefix of a proxy.
        path=None,
        secure=request.headers.get("origin", "").startswith("https:")
        or request.headers.get("x-forwarded-proto") == "https",
        httponly=True,
        samesite="lax",
    )
    return response


def _redirect_without_cookie(token: bytes) -> Response:
    response = RedirectResponse("./", 303)
    # The default path is the page's directory, as when the cookie was set.
    response.set_cookie(_get_cookie_name(token), max_age=0, path=None, httponly=True)
    return response


def build_unauthorized_response(detail: str) -> Response:
    return build_problem_response(401, detail, headers=_CHALLENGE)


async def _read_form_token(request: Request) -> bytes:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _MAX_FORM_BYTES:
            return b""
    return dict(parse_qsl(body.decode(errors="replace"))).get("token", "").strip().encode()


def _render_form(notice: str) -> Response:
    headers = _CHALLENGE | {"Content-Security-Policy": _FORM_SECURITY_POLICY}
    return HTMLResponse(_FORM.format(style=_STYLE, notice=notice), 401, headers)


def _create_signer(token: bytes) -> Signer:
    # TimestampSigner would reject a new cookie from a replica whose clock is ahead.
    return Signer(token, salt="sign-in", key_derivation="hmac", digest_method=hashlib.sha256)


def _get_cookie_name(token: bytes) -> str:
    """Return a name derived from ``token``, because all ports of a host share their cookies."""
    return f"cognition-protocols-{hmac.new(token, b'name', 'sha256').hexdigest()[:6]}"


logger = logging.getLogger(__name__)

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    # The hash of the empty string: the charts add an empty style element and fill it by script.
    "style-src 'self' 'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'self'",
    "frame-ancestors 'none'",
)
_SECURITY_HEADERS = {
    "Content-Security-Policy": "; ".join(_CONTENT_SECURITY_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class AccessMiddleware:
    def __init__(self, app: ASGIApp, settings: ServeSettings) -> None:
        self._app, self._settings = app, settings
        self._limited_app = RequestBodyLimitMiddleware(app, _MAX_PATCH_BYTES)
        outage = OutageLogger(logger, "loading the token")
        self._token = BearerToken(settings.serve_token, settings.serve_token_file, outage)
        self._public_url = urlsplit(str(settings.serve_url or ""))
        # On other addresses a server has many host names, and the token or proxy controls access.
        self._checks_host = is_loopback(settings.serve_host) and (
            bool(settings.serve_url) or not settings.serve_behind_proxy
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        response = await self._intercept_request(Request(scope, receive))
        app = self._limited_app if scope.get("method") == "PATCH" else self._app
        await (response or app)(scope, receive, send_with_headers)

    async def _intercept_request(self, request: Request) -> Response | None:
        """Return a rejection or sign-in response, or None if ``request`` may reach the app."""
        path = request.scope["path"]
        if path in PROBE_PATHS:
            return None
        if self._checks_host and not self._is_allowed_host(request.headers.get("host", "")):
            return build_problem_response(
                403,
                "the Host header must be localhost; to allow another address, set "
                "COGNITION_PROTOCOLS_SERVE_URL",
                "HostRefused",
            )
        if self._is_cross_origin(request):
            return build_problem_response(
                403,
                "cross-origin requests are not allowed; behind a proxy, set its address in "
                "COGNITION_PROTOCOLS_SERVE_URL",
                "OriginRefused",
            )
        token = self._token.read_token()
        # The card is public, because it tells an A2A client that a token is required.
        if token is None or path in CARD_PATHS:
            return None
        if not token:
            return build_unauthorized_response("the server has no token yet; see its log")
        if path == "/" and request.method == "GET" and "token" in request.query_params:
            return handle_sign_in_link(request, token)
        if path == _SIGN_OUT_PATH and request.method == "POST":
            return _redirect_without_cookie(token)
        if verify_bearer_token(token, request.headers.get("authorization", "")):
            return None
        return (
            None if is_signed_in(request, token) else await handle_unauthenticated(request, token)
        )

    def _is_allowed_host(self, host: str) -> bool:
        """Return whether ``host`` is loopback or the public host name. Prevents DNS rebinding."""
        name = host.rpartition(":")[0] if host.rpartition(":")[2].isdecimal() else host
        return is_loopback(name) or name.strip("[]").lower() == self._public_url.hostname

    def _is_cross_origin(self, request: Request) -> bool:
        headers = request.headers
        site, origin = headers.get("sec-fetch-site"), headers.get("origin")
        if origin is None:
            # Image and script requests send no Origin header. Cross-site navigation is allowed.
            is_navigation = headers.get("sec-fetch-dest") == "document"
            return site in ("cross-site", "same-site") and not is_navigation
        allowed_hosts = {headers.get("host", "").lower(), self._public_url.netloc} - {""}
        # Only the browser can set Sec-Fetch-Site, and it stays valid if a proxy rewrites Host.
        return site != "same-origin" and origin.partition("://")[2].lower() not in allowed_hosts
