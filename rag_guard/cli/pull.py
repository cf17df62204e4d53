"""`rag-guard pull`: fetch the `local` scorer's model ahead of its first use."""

from __future__ import annotations

from rag_guard.cli.common import AsJson, print_json, say, stderr
from rag_guard.settings import Settings


def pull(as_json: AsJson = False) -> None:
    """Download and build the model of the `local` scorer, which then works offline."""
    from rag_guard.scorers.local import LocalScorer, hub

    own = Settings.load().local_model
    scorer = LocalScorer(own)
    folder = own.resolve() if own else hub.cache_folder()
    built = not folder.exists()
    if built:
        # The hub's client draws the progress bar, on standard error.
        stderr.print(f"Fetching {hub.REPOSITORY} (290 MB), then building it.", soft_wrap=True)
    scorer.load()
    if as_json:
        model, revision = (None, None) if own else (hub.REPOSITORY, hub.REVISION)
        print_json({"model": model, "revision": revision, "folder": folder, "built": built})
    else:
        say(f"The model is ready in {folder}")
