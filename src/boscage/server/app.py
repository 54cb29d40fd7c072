"""Assembly of the ASGI application from its routers, static files and error handlers, and its server."""

import socket
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel

from boscage.review.cases import ConflictError, UnknownCaseError
from boscage.review.database import QueueFileError
from boscage.review.queue import ReviewQueue
from boscage.server.middleware import MIN_TOKEN_LENGTH, SecurityMiddleware
from boscage.server.review_routes import create_review_router
from boscage.server.scoring_routes import create_scoring_router

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_STATUS_CODES: dict[type[Exception], int] = {UnknownCaseError: 404, ConflictError: 409, QueueFileError: 503}
_DEFAULT_ERROR_STATUS_CODE = 422


class ErrorResponse(BaseModel):
    """The reason why the request was rejected, and how to fix it."""

    detail: str


def create_app(model: Any, token: str, queue: ReviewQueue | None = None, host_names: Collection[str] = ()) -> FastAPI:
    """Build an ASGI application that scores rows with the fitted `model`, for clients that send `token`.

    With the `queue` of a cascade, it also serves the review page. `host_names` are the names that the Host header may
    have, besides localhost and IP addresses.
    """
    has_valid_characters = token.isascii() and token.replace("-", "").replace("_", "").isalnum()
    if len(token) < MIN_TOKEN_LENGTH or not has_valid_characters:
        # The token is a secret, so the message does not show it.
        raise ValueError(f"The token must be {MIN_TOKEN_LENGTH} or more letters, digits, hyphens and underscores.")
    # FastAPI's built-in documentation pages are disabled because they load scripts from another host.
    app = FastAPI(title="Boscage", version="1", docs_url=None, redoc_url=None, redirect_slashes=False)

    @app.get("/health", tags=["Service"])
    async def get_health() -> dict[str, str]:
        """Check that the server is running. This route needs no token."""
        return {"status": "ok"}

    routers = [create_scoring_router(model, queue)]
    if queue:
        routers.append(create_review_router(queue, str(model.pos_label_)))
    for router in routers:
        # `SecurityMiddleware` checks the token. This dependency only declares it in the OpenAPI document.
        bearer_scheme = Depends(HTTPBearer(auto_error=False))
        app.include_router(router, dependencies=[bearer_scheme], responses={"4XX": {"model": ErrorResponse}})

    static_files = {f"/static/{file.name}": file for file in _STATIC_DIRECTORY.iterdir() if file.suffix in _MEDIA_TYPES}
    static_files["/"] = _STATIC_DIRECTORY / ("review.html" if queue else "docs.html")
    static_files["/docs"] = _STATIC_DIRECTORY / "docs.html"
    for url_path, file in static_files.items():
        app.add_route(url_path, _create_file_endpoint(file), include_in_schema=False)

    app.add_exception_handler(ValueError, _create_error_response)
    app.add_exception_handler(RequestValidationError, _create_error_response)
    app.add_middleware(SecurityMiddleware, token=token, public_paths={"/health", *static_files}, host_names=host_names)
    return app


def create_listening_socket(host: str, port: int) -> socket.socket:
    """Bind a socket, so that the caller can print its address before serving. `port=0` selects any free port."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ValueError(f"Cannot listen on {host}, port {port}: {error.strerror}. Try another --port.") from None
    # With Nagle's algorithm, a small response body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run_server(app: FastAPI, listener: socket.socket) -> None:
    """Serve `app` on the socket `listener` until the process is interrupted."""
    config = uvicorn.Config(app, log_level="warning", ws="none", proxy_headers=False, server_header=False)
    uvicorn.Server(config).run([listener])


def _create_file_endpoint(file: Path) -> Callable[[Request], Response]:
    """Read `file` once, and return an endpoint that serves it from memory."""
    content = file.read_bytes()
    return lambda _: Response(content, media_type=_MEDIA_TYPES[file.suffix])


async def _create_error_response(_: Request, error: Exception) -> Response:
    """Convert `error` to an `ErrorResponse` body. Of several validation errors, only the first is reported."""
    if isinstance(error, RequestValidationError):
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        detail = f"{location:.100}: {first_error['msg']}."
    else:
        detail = str(error)
    detail = detail.encode(errors="backslashreplace").decode()  # a request may contain lone surrogates
    return JSONResponse({"detail": detail}, _STATUS_CODES.get(type(error), _DEFAULT_ERROR_STATUS_CODE))
