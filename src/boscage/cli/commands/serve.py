"""Implement `boscage serve`: run the HTTP prediction API and the review page."""

import ipaddress
import os
import secrets
from pathlib import Path
from typing import Annotated

import typer

from boscage.cli.commands.review import AuditRateOption, load_cascade
from boscage.cli.options import JobsOption, ModelFileArgument, TrustedOption, load_model
from boscage.cli.output import print_notice, print_result

_TOKEN_BYTES = 24


def run_serve(
    model_path: ModelFileArgument,
    queue_path: Annotated[
        Path | None,
        typer.Option("--queue", metavar="FILE", help="A cascade's review queue, which is made if there is none."),
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A name by which clients reach the server. Repeatable.")
    ] = None,
    audit_rate: AuditRateOption = None,
    hold_minutes: Annotated[
        float | None, typer.Option(help="How long a reviewer keeps a case.", show_default="15")
    ] = None,
    jobs: JobsOption = None,
    trusted: TrustedOption = None,
) -> None:
    """Score JSON rows over HTTP and, for a cascade with a queue, serve the review page.

    The token is new at each start, unless the variable BOSCAGE_TOKEN gives one.
    """
    if not queue_path and (audit_rate is not None or hold_minutes is not None):
        raise ValueError("--audit-rate and --hold-minutes are settings of a queue. Pass --queue too.")

    from boscage.review.queue import DEFAULT_HOLD_MINUTES, ReviewQueue
    from boscage.server.app import create_app, create_listening_socket, run_server
    from boscage.server.middleware import derive_reviewer_token

    model = load_cascade(model_path, trusted, jobs) if queue_path else load_model(model_path, trusted, jobs)
    environment_token = os.environ.get("BOSCAGE_TOKEN")
    token = environment_token or secrets.token_urlsafe(_TOKEN_BYTES)
    if hold_minutes is None:
        hold_minutes = DEFAULT_HOLD_MINUTES
    with create_listening_socket(host, port) as listener:
        queue = ReviewQueue(queue_path, audit_rate=audit_rate, hold_minutes=hold_minutes) if queue_path else None
        app = create_app(model, token, queue, [host, *(allow_host or ())])
        bound_host, bound_port = listener.getsockname()[:2]
        url_host = f"[{bound_host}]" if ":" in bound_host else bound_host
        url = f"http://{url_host}:{bound_port}"
        print_result(f"Serving {model_path} at {url}")
        if environment_token:  # a long-lived secret must stay out of logs
            print_result("Token: the value of BOSCAGE_TOKEN")
            print_result(f"API documentation: {url}/docs")
        else:
            print_result(f"Token: {token}")
            print_result(f"API documentation: {url}/docs#token={token}")
        if queue_path:
            print_result(f"Review page: {url}/#token={derive_reviewer_token(token)}")
        if not ipaddress.ip_address(bound_host).is_loopback:
            print_notice(
                "Other machines can reach this server, and HTTP is not encrypted. Put a proxy with TLS before it."
            )
        run_server(app, listener)
