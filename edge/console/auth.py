"""Authentication for the console, and protection against cross-site requests."""

from __future__ import annotations

import hashlib
import hmac
import unicodedata
from ipaddress import ip_address

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from pydantic import SecretStr, ValidationError

from edge.console.request_models import LoginRequest

COOKIE_NAME, LOGIN_DURATION_S = "flawd", 30 * 86400
SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'; "
        "form-action 'self'; base-uri 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def create_error_response(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)


def _is_loopback(request: web.Request) -> bool:
    """Check the Host header, which still holds the other site's name after DNS rebinding."""
    try:
        host = request.url.host or ""
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def _is_cross_site(request: web.Request) -> bool:
    origin, site = request.headers.get("Origin"), request.headers.get("Sec-Fetch-Site", "none")
    if origin is not None and origin.partition("://")[2] != request.host:
        return True
    return site not in ("same-origin", "none") and not _is_page_navigation(request)


def _is_page_navigation(request: web.Request) -> bool:
    """Return whether `request` opens the page or a report, which any site may link to."""
    if request.method != "GET":
        return False
    # Over plain HTTP, browsers send Accept but no Sec-Fetch-Dest.
    destination = request.headers.get("Sec-Fetch-Dest") or request.headers.get("Accept", "")
    is_document = destination == "document" or "text/html" in destination
    return request.path == "/" or (is_document and "/report." in request.path)


def _matches_secret(supplied: str, expected: str) -> bool:
    """Compare in constant time, in NFC form: a keyboard may send ü as one code point or two."""
    supplied_nfc, expected_nfc = (
        unicodedata.normalize("NFC", text) for text in (supplied, expected)
    )
    return hmac.compare_digest(supplied_nfc.encode(errors="replace"), expected_nfc.encode())


def create_auth_middleware(token: SecretStr | None, login_page: str) -> Middleware:
    secret = token.get_secret_value() if token else ""
    session_cookie = hashlib.sha256(f"console {secret}".encode()).hexdigest()

    async def handle_login(request: web.Request) -> web.Response:
        try:
            supplied = LoginRequest.model_validate_json(await request.read()).token
        except ValidationError:
            supplied = ""
        if secret and not _matches_secret(supplied, secret):
            return create_error_response(401, "that is not the token")
        response = web.json_response({})
        response.set_cookie(
            COOKIE_NAME,
            session_cookie,
            httponly=True,
            samesite="Lax",
            max_age=LOGIN_DURATION_S,
            secure=request.secure,
        )
        return response

    async def authenticate_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        if _is_cross_site(request) or not (secret or _is_loopback(request)):
            return create_error_response(
                403, "the request comes from another site, or names another host"
            )
        if request.method == "POST" and request.content_type != "application/json":
            return create_error_response(415, "send application/json")
        if (request.method, request.path) == ("POST", "/api/login"):
            return await handle_login(request)
        has_bearer_token = _matches_secret(
            request.headers.get("Authorization", ""), f"Bearer {secret}"
        )
        is_authenticated = (
            not secret
            or has_bearer_token
            or _matches_secret(request.cookies.get(COOKIE_NAME, ""), session_cookie)
        )
        if is_authenticated or request.path.startswith("/static/"):
            return await handler(request)
        if _is_page_navigation(request):
            return web.Response(status=401, text=login_page, content_type="text/html")
        return create_error_response(401, "the token is missing or wrong")

    @web.middleware
    async def handle_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        response = await authenticate_request(request, handler)
        for name, value in SECURITY_HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    return handle_request
