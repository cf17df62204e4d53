"""For reviewers: `rag-guard queue`, the console (`rag-guard review`) and its tokens."""

from __future__ import annotations

import getpass
import shlex
import socket
import sys
from functools import partial
from typing import Annotated

import typer
from rich.table import Table
from rich.text import Text

from rag_guard._util.display import counted, score, source
from rag_guard.cli.common import (
    AsJson,
    GuardName,
    existing_store,
    marked,
    plain_table,
    print_json,
    say,
    settings_of,
    shown,
    stderr,
    stdout,
)
from rag_guard.errors import InputError, needs_extra
from rag_guard.review.queue import ReviewQueue
from rag_guard.store import Store, tokens
from rag_guard.store.queue import Reason
from rag_guard.store.reviews import ReviewItem
from rag_guard.store.tokens import Kind
from rag_guard.types.record import Issue, Record

queue_app = typer.Typer(help="List, show and resolve the answers that wait for review.")

Id = Annotated[str, typer.Argument(help="The answer's id.")]
ReviewerName = Annotated[str | None, typer.Option(help="Default: your login name.")]
Limit = Annotated[int, typer.Option(min=1, help="How many items to list.")]
token_app = typer.Typer(help="Add, list and revoke the console's tokens.", no_args_is_help=True)
Holder = Annotated[str, typer.Argument(metavar="HOLDER", help="The name that labels will carry.")]


@queue_app.callback(invoke_without_command=True)
def _list_by_default(
    context: typer.Context, limit: Limit = 50, name: GuardName = None, as_json: AsJson = False
) -> None:
    if context.invoked_subcommand is None:
        list_items(limit, name, as_json)
    elif name or as_json:
        raise typer.BadParameter(f"put the options after '{context.invoked_subcommand}'")


@queue_app.command("list")
def list_items(limit: Limit = 50, name: GuardName = None, as_json: AsJson = False) -> None:
    """List the pending items, first to be reviewed first."""
    settings, store = existing_store(name)
    items = ReviewQueue(store, settings).pending(limit)
    if as_json:
        return print_json({"items": items})
    if not items:
        return stdout.print(f"Nothing waits for review under the guard {settings.name!r}.")
    # Not a table: beside an id of 36 characters, a terminal has no room left for the texts.
    return stdout.print(shown("\n").join(map(_entry, items)), end="")


@queue_app.command("next")
def take(
    reviewer: ReviewerName = None,
    skip: Annotated[
        bool, typer.Option("--skip", help="Leave the item you hold to others.")
    ] = False,
    name: GuardName = None,
    as_json: AsJson = False,
) -> None:
    """Show the next item, and hold it for you. Audits get their share."""
    queue, author = _queue(name), _author(reviewer)
    item = queue.take(author)
    if item and skip:
        queue.skip(item.id, reviewer=author)
        item = queue.take(author)
    if as_json:
        return print_json({"item": item})
    if item is None:
        return stdout.print("Nothing is left for you to review.")
    stdout.print(_details(item))
    command = ["rag-guard", "queue", "resolve", "--grounded", *(["--name", name] if name else [])]
    command += [] if reviewer is None else ["--reviewer", reviewer]
    command += ["--"] * item.id.startswith("-") + [item.id]
    return say(f"\nTo label it, with --grounded or --ungrounded:\n{shlex.join(command)}", "dim")


@queue_app.command()
def show(id: Id, name: GuardName = None, as_json: AsJson = False) -> None:
    """Show one answer, with its passages, assessments and labels."""
    record = _queue(name).get(id)
    if as_json:
        return print_json(record)
    return stdout.print(_details(record))


@queue_app.command()
def resolve(
    id: Id,
    grounded: Annotated[
        bool,
        typer.Option("--grounded/--ungrounded", help="Whether the passages support the answer."),
    ],
    reviewer: ReviewerName = None,
    correction: Annotated[str | None, typer.Option(help="The right answer.")] = None,
    note: Annotated[str | None, typer.Option(help="Anything else worth keeping.")] = None,
    issue: Annotated[list[Issue] | None, typer.Option(help="What is wrong. Repeatable.")] = None,
    rating: Annotated[int | None, typer.Option(min=1, max=5, help="From 1 to 5.")] = None,
    name: GuardName = None,
    as_json: AsJson = False,
) -> None:
    """Label an answer, which takes it out of the queue."""
    label = _queue(name).resolve(
        id,
        grounded=grounded,
        reviewer=_author(reviewer),
        correction=correction,
        note=note,
        issues=issue or (),
        rating=rating,
    )
    if as_json:
        return print_json({"id": id, **dict(label)})
    return stdout.print(shown(f"Labelled {id} {'grounded' if grounded else 'ungrounded'}."))


@queue_app.command()
def undo(
    id: Annotated[str | None, typer.Argument(help="Default: the last that you labelled.")] = None,
    reviewer: ReviewerName = None,
    name: GuardName = None,
    as_json: AsJson = False,
) -> None:
    """Withdraw your latest label. It stays in the history."""
    reviewer = _author(reviewer)
    record = _queue(name).undo(reviewer, id)
    if record is None:
        raise InputError(f"{reviewer} has no label to undo" + (f" on {id}" if id else ""))
    if as_json:
        return print_json(record)
    again = " It waits for review again." * isinstance(record, ReviewItem)
    return stdout.print(shown(f"Withdrew your label on {record.id}.{again}"))


@queue_app.command()
def archive(
    older_than: Annotated[
        float, typer.Option(min=0, help="In days since the last activity. 0 is any age.")
    ],
    below_risk: Annotated[
        float | None, typer.Option(min=0, max=1, help="Also spares blocks and complaints.")
    ] = None,
    reason: Annotated[Reason | None, typer.Option(help="Only items with this reason.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count them.")] = False,
    name: GuardName = None,
    as_json: AsJson = False,
) -> None:
    """Close the items that nobody will reach. On a terminal, it shows their count and asks."""
    close = partial(
        _queue(name).archive, older_than_days=older_than, below_risk=below_risk, reason=reason
    )
    asks = sys.stdin.isatty() and sys.stdout.isatty() and not (dry_run or as_json)
    if asks and (found := close(dry_run=True)).items:
        typer.confirm(found.summary("This archives") + " Go on?", abort=True)
    done = close(dry_run=dry_run)
    if as_json:
        return print_json(done)
    undo = " To undo it: rag-guard queue unarchive" if done.at else ""
    return say(done.summary("It would archive" if dry_run else "Archived") + undo)


@queue_app.command()
def unarchive(name: GuardName = None, as_json: AsJson = False) -> None:
    """Undo the last archiving. Run it again for the one before."""
    done = _queue(name).unarchive()
    return print_json(done) if as_json else say(done.summary("Brought back"))


def _queue(name: str | None) -> ReviewQueue:
    settings, store = existing_store(name)
    return ReviewQueue(store, settings)


def _author(reviewer: str | None) -> str:
    return getpass.getuser() if reviewer is None else reviewer


def _entry(item: ReviewItem) -> Text:
    """A line of facts, then the question and the first reason, each cut to one line."""
    later = [c.reason for d in item.assessments[1:] for c in d.claims if c.faulty]
    risk = (item.background or item).risk if item.reason == Reason.BACKGROUND else item.risk
    facts = f"  {item.reason}" + (f", risk {score(risk)}" if risk is not None else "")
    facts += f", {item.count:,} answers" if item.count > 1 else ""
    lines = [shown(item.id, "bold") + facts]
    about = ((item.question or item.answer, "dim"), (next(iter(item.reasons + later), ""), ""))
    for text, style in about:
        if text:
            lines.append(shown("  " + " ".join(text[:1_000].split()), style))
            lines[-1].truncate(stdout.width, overflow="ellipsis")
    return shown("\n").join(lines) + "\n"


def _details(record: Record) -> Table:
    table = plain_table()
    table.add_row("id", shown(record.id))
    table.add_row("time", f"{record.created_at:%Y-%m-%d %H:%M:%S} UTC")
    table.add_row("action", f"{record.action}; served: {record.served}")
    if isinstance(record, ReviewItem):
        table.add_row("queued", f"{record.reason}, for {counted(record.count, 'answer')}")
    for turn in record.history:
        table.add_row(shown(turn.role), shown(turn.content, "dim"))
    if record.answer is None:
        table.add_row("answer", "(its texts are no longer stored)")
    else:
        claims = [c for d in record.assessments if d.answer is None for c in d.claims]
        table.add_row("question", shown(record.question or ""))
        table.add_row("answer", marked(record.answer, claims))
        if record.text != record.answer:
            table.add_row("served", shown(record.text or ""))
    for number, passage in enumerate(record.contexts or (), 1):
        about = source(passage)
        table.add_row(
            f"passage {number}", shown(f"{about}\n" if about else "", "dim") + shown(passage.text)
        )
    for each in record.assessments:
        lines = [
            f"{each.scorer}: {each.action}, {each.grounding}, risk {score(each.risk)}, "
            f"coverage {score(each.coverage)}",
            *(claim.reason for claim in each.claims if claim.faulty),
            *(
                f"undecided: {claim.text} ({claim.reason})"
                for claim in each.claims
                if claim.undecided
            ),
            *(f"{finding.message}. {finding.advice}" for finding in each.findings),
            *([f"not checked: {each.cause}"] if each.cause else []),
        ]
        table.add_row(each.stage, shown("\n- ".join(lines)))
    for told in record.feedback:
        parts = (
            f"{name}: {value}" for name, value in told if value is not None and name != "created_at"
        )
        table.add_row("feedback", shown(", ".join(parts)))
    for label in sorted((*record.labels, *record.undone_labels), key=lambda each: each.created_at):
        said = f"{'grounded' if label.grounded else 'ungrounded'}, by {label.reviewer}"
        said += f", rated {label.rating}" if label.rating else ""
        said += f", on its repeat {label.given_on}" if label.given_on else ""
        parts = (
            ("right: " if each.grounded else "wrong: ")
            + (record.answer or "")[each.start : each.end]
            for each in label.claims
        )
        remarks = filter(
            None, (said, *parts, ", ".join(label.issues), label.correction, label.note)
        )
        table.add_row("undone label" if label.undone_at else "label", shown("\n".join(remarks)))
    return table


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
    from rag_guard.web.access import LOOPBACK
    from rag_guard.web.app import build

    settings = settings_of(name)
    store = Store.of(settings)
    if settings.store and not store.exists():
        stderr.print(shown(f"There was no store at {store.place}, so this starts an empty one."))
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        advice = "Give another --port or --host."
        raise InputError(f"cannot listen on {host}, port {port}: {error}. {advice}") from None
    with listener:
        reached = {"0.0.0.0": "127.0.0.1", "::": "::1", "": "127.0.0.1"}.get(host, host)
        app = build(settings, store, also_host=reached)
        reviewer = _author(reviewer)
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
    table = plain_table("holder", "kind", "made (UTC)", "ends")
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
