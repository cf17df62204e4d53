"""`rag-guard review` serves the console, and `rag-guard token` says who may use it."""

from __future__ import annotations

import getpass
import socket
from typing import Annotated

import typer
from rich.table import Table

from rag_guard.cli.common import (
    AsJson,
    GuardName,
    existing_store,
    print_json,
    shown,
    stderr,
    stdout,
)
from rag_guard.errors import InputError, needs_extra
from rag_guard.store import tokens
from rag_guard.store.tokens import Kind

token_app = typer.Typer(help="Add, list and revoke the console's tokens.", no_args_is_help=True)

Holder = Annotated[str, typer.Argument(metavar="HOLDER", help="The name that labels will carry.")]


def review(
    port: Annotated[int, typer.Option(min=0, max=65_535, help="0 takes a free one.")] = 8765,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    reviewer: Annotated[
        str | None, typer.Option(help="Whom the link signs in. Default: your login name.")
    ] = None,
    name: GuardName = None,
) -> None:
    """Serve the review console, and print a link that signs you in."""
    with needs_extra("web"):
        import uvicorn
    from rag_guard.web.app import build
    from rag_guard.web.shield import LOOPBACK

    settings, store = existing_store(name)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        advice = "Give another --port or --host."
        raise InputError(f"cannot listen on {host}, port {port}: {error}. {advice}") from None
    with listener:
        reached = {"0.0.0.0": "127.0.0.1", "::": "::1", "": "127.0.0.1"}.get(host, host)
        app = build(settings, store, also_host=reached)
        reviewer = getpass.getuser() if reviewer is None else reviewer
        token = tokens.issue(store, reviewer, Kind.LINK)
        if host not in LOOPBACK:
            stderr.print("This is plain HTTP beyond loopback: put a proxy with TLS in front.")
        stderr.print(
            shown(f"The console of {settings.name!r} is up. Ctrl-C stops it.\n")
            + shown(f"This link signs {reviewer} in, once, within an hour:")
        )
        address = f"[{reached}]" if ":" in reached else reached
        # Browsers send no fragment, so the token reaches no access log.
        typer.echo(f"http://{address}:{listener.getsockname()[1]}/#token={token}")
        # The peer's own address decides whether it is a trusted proxy, and searches hold texts.
        config = uvicorn.Config(
            app, proxy_headers=False, access_log=False, log_level="warning", ws="none"
        )
        uvicorn.Server(config).run([listener])


@token_app.command()
def add(
    holder: Holder,
    metrics: Annotated[
        bool, typer.Option("--metrics", help="For Prometheus: it reads /metrics only.")
    ] = False,
    name: GuardName = None,
    as_json: AsJson = False,
) -> None:
    """Make a token and print it. Only its hash is kept."""
    kind = Kind.METRICS if metrics else Kind.PERSONAL
    token = tokens.issue(existing_store(name)[1], holder, kind)
    if as_json:
        return print_json({"name": holder.strip(), "kind": kind, "token": token})
    stderr.print(shown(f"The {kind} token of {holder}. It will not be shown again:"))
    return typer.echo(token)


@token_app.command("list")
def list_tokens(name: GuardName = None, as_json: AsJson = False) -> None:
    """List the tokens, unused links and browser sessions that hold."""
    grants = tokens.grants(existing_store(name)[1])
    if as_json:
        return print_json({"tokens": grants})
    if not grants:
        return stdout.print("Nobody has a token. Make one with: rag-guard token add HOLDER")
    table = Table("holder", "kind", "made (UTC)", "ends", box=None, pad_edge=False)
    for grant in grants:
        ends = f"{grant.expires_at:%Y-%m-%d %H:%M}" if grant.expires_at else "when revoked"
        table.add_row(shown(grant.name), grant.kind, f"{grant.created_at:%Y-%m-%d %H:%M}", ends)
    return stdout.print(table)


@token_app.command()
def revoke(holder: Holder, name: GuardName = None, as_json: AsJson = False) -> None:
    """End someone's tokens and sign their browsers out. Their labels stay."""
    ended = tokens.revoke(existing_store(name)[1], holder)
    if not ended:
        raise InputError(f"{holder} has no token. See: rag-guard token list")
    if as_json:
        return print_json({"name": holder.strip(), "revoked": ended})
    return stdout.print(shown(f"Revoked the tokens and sessions of {holder}."))
