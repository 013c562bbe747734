"""The megatron-ara command."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence

import typer
from pydantic import ValidationError

from megatron_ara.cli import (
    chat,
    clean,
    embeddings,
    evaluation,
    examples,
    inspect,
    plan,
    report,
    shards,
    tokenizer,
    training,
)
from megatron_ara.common.errors import UserError
from megatron_ara.common.progress import note


def run_app(app: typer.Typer, arguments: Sequence[str] | None = None, name: str | None = None) -> None:
    """Run a command line. A user's mistake ends it with one message and exit status 2."""
    try:
        app(arguments, prog_name=name)
    except ValidationError as error:
        first = error.errors()[0]
        note(f"error: {'.'.join(map(str, first['loc']))}: {first['msg'].removeprefix('Value error, ')}")
        sys.exit(2)
    except (UserError, OSError) as error:
        note(f"error: {error}")
        sys.exit(2)


def main(arguments: Sequence[str] | None = None) -> None:
    gc.set_threshold(200_000)  # reading a large tokenizer.json would set off one full collection after another
    atexit.register(gc.freeze)  # or leaving takes a second, to collect what torch and transformers made
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then faults a large tensor in 2 MB at a time
    app = typer.Typer(
        help="Teach an English language model Arabic.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for module in (examples, plan, training, clean, tokenizer, embeddings, shards, inspect, evaluation, report, chat):
        app.add_typer(module.commands)
    run_app(app, arguments, "megatron-ara")
