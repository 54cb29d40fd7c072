"""Middleware that validates every request before routing, and adds security headers to every response.

The token is sent only in a header, never in a cookie, so a cross-site request carries no credentials. Reviewers have a
derived token that is valid only under /review/, because the API token would let them look up a case's score before
their verdict.
"""

from __future__ import annotations

import hmac
import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_MEBIBYTES = 8
MAX_BODY_BYTES = MAX_BODY_MEBIBYTES * 2**20
MIN_TOKEN_LENGTH = 16

_SECURITY_HEADERS = {
    b"content-security-policy": b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    b"connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    b"x-content-type-options": b"nosniff",
    b"referrer-policy": b"same-origin",
    b"cross-origin-resource-policy": b"same-origin",
    b"cache-control": b"no-store",
}


def derive_reviewer_token(token: str) -> str:
    """Return the review page's token, from which the API token `token` cannot be recovered."""
    return hmac.new(token.encode(), b"reviewer", "sha256").hexdigest()[:32]


class SecurityMiddleware:
    """ASGI middleware that checks the host, origin, token, content type and body size of each request.

    `public_paths` can be read without a token. `host_names` are accepted in addition to localhost and IP addresses.
    """

    def __init__(self, app: ASGIApp, token: str, public_paths: Collection[str], host_names: Collection[str]) -> None:
        self._app = app
        self._public_paths = public_paths
        self._api_token = token.encode()
        self._reviewer_token = derive_reviewer_token(token).encode()
        self._host_names = {"localhost", *map(str.lower, host_names)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_SECURITY_HEADERS.items()]
            await send(message)

        headers = Headers(scope=scope)
        is_safe_method = scope["method"] in ("GET", "HEAD")
        try:
            self._check_host(headers.get("host", ""))
            if not is_safe_method:
                _check_same_origin(headers)
            if not (is_safe_method and scope["path"] in self._public_paths):
                self._check_token(headers.get("authorization", ""), scope["path"])
            if not is_safe_method:
                _check_body_headers(headers)
        except HTTPException as error:
            response = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
            return await response(scope, receive, send_with_headers)
        return await self._app(scope, _limit_body_size(receive), send_with_headers)

    def _check_host(self, host: str) -> None:
        """Reject an unknown host name. DNS rebinding would otherwise make another site's pages same-origin."""
        try:
            host_name = urlsplit(f"//{host}").hostname or ""
            if host_name not in self._host_names:
                ipaddress.ip_address(host_name)
        except ValueError:
            detail = "The name in the Host header is not allowed. Start the server with --allow-host NAME."
            raise HTTPException(400, detail) from None

    def _check_token(self, authorization: str, path: str) -> None:
        """Accept the API token for any `path`, and the reviewer token only under /review/."""
        scheme, _, credentials = authorization.encode().partition(b" ")
        request_token = credentials.strip() if scheme.lower() == b"bearer" else b""
        if hmac.compare_digest(request_token, self._api_token):
            return
        if not hmac.compare_digest(request_token, self._reviewer_token):
            detail = "Send the token that the server printed at start, as the header 'Authorization: Bearer TOKEN'."
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
        if not path.startswith("/review/"):
            raise HTTPException(403, "The review page's token is valid only under /review/. Send the API token.")


def _check_same_origin(headers: Headers) -> None:
    is_cross_origin = "origin" in headers and headers["origin"].partition("://")[2].lower() != headers["host"].lower()
    if is_cross_origin or headers.get("sec-fetch-site", "same-origin") not in ("same-origin", "none"):
        raise HTTPException(403, "Cross-origin requests are not allowed.")


def _check_body_headers(headers: Headers) -> None:
    content_length = headers.get("content-length", "")
    if content_length.isdecimal():
        _check_body_size(int(content_length))
    media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json":
        raise HTTPException(415, "Send JSON, with the header 'Content-Type: application/json'.")


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise HTTPException(
            413, f"The body exceeds the limit of {MAX_BODY_MEBIBYTES} MiB. Send fewer rows per request."
        )


def _limit_body_size(receive: Receive) -> Receive:
    """Wrap `receive` to enforce `MAX_BODY_BYTES` on a chunked body, which has no Content-Length header."""
    byte_count = 0

    async def receive_with_limit() -> Message:
        nonlocal byte_count
        message = await receive()
        byte_count += len(message.get("body", b""))
        _check_body_size(byte_count)
        return message

    return receive_with_limit
