"""The preprocess and inspect commands."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from megatron_ara.cli import options
from megatron_ara.cli.output import JsonFlag, print_json, print_table

if TYPE_CHECKING:
    from megatron_ara.data.inspection import Inspection
    from megatron_ara.data.preprocess import Summary

commands = typer.Typer()


@commands.command()
def preprocess(
    corpus: options.CorpusPaths,
    tokenizer: Annotated[str, typer.Option(metavar="MODEL", help="A hub id or a folder with tokenizer.json.")],
    out: Annotated[Path, typer.Option(metavar="PREFIX", help="Writes PREFIX.bin, PREFIX.idx and a manifest.")],
    workers: options.Workers = None,
    held_out: Annotated[float, typer.Option(help="The share of documents to write to PREFIX.held-out instead.")] = 0.0,
    part_mb: Annotated[int, typer.Option(min=1, help="Start a numbered part past this much input or output.")] = 2000,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace other shards at PREFIX.")] = False,
    text_key: options.TextKey = "text",
    encoding: options.Encoding = "utf-8",
    text_unit: options.TextUnit = "line",
    max_bad: options.MaxBad = 0.01,
    engine: options.Engine = None,
    jobs: options.Jobs = None,
    engine_options: options.EngineOptions = None,
    as_json: JsonFlag = False,
) -> None:
    """Tokenize a corpus into Megatron shards. Run again, a killed job goes on where it stopped."""
    from megatron_ara.common.vocabulary import Vocabulary
    from megatron_ara.corpus.reader import Corpus
    from megatron_ara.data import preprocess as step

    summary = step.preprocess(
        Corpus(tuple(corpus), text_key, encoding, held_out, text_unit, max_bad),
        Vocabulary.load(tokenizer),
        out,
        workers,
        part_bytes=part_mb * 10**6,
        overwrite=overwrite,
        executor=options.executor_from(engine, jobs, engine_options),
    )
    if as_json:
        print_json(asdict(summary))
    else:
        print_summary(summary)


def print_summary(summary: "Summary") -> None:
    rows = [
        ("written", summary.documents, summary.tokens),
        ("held out", summary.held_out_documents, summary.held_out_tokens),
        ("empty", summary.empty, None),
        ("bad", summary.bad, None),
        ("read", summary.read, None),
    ]
    print_table((summary.prefix.name, "documents", "tokens"), rows)


@commands.command()
def inspect(
    path: Annotated[Path, typer.Argument(help="The prefix of shards.")],
    tokenizer: Annotated[str | None, typer.Option(metavar="MODEL", help="Check against this tokenizer.")] = None,
    document: Annotated[list[int] | None, typer.Option(metavar="N", help="Decode this document; repeatable.")] = None,
    blend: Annotated[bool, typer.Option("--blend", help="Print only the list for Megatron's --data-path.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Verify shards, count and decode their documents, and give their blend list."""
    from megatron_ara.common.vocabulary import Vocabulary
    from megatron_ara.data.inspection import inspect_shards

    found = inspect_shards(path, Vocabulary.load(tokenizer) if tokenizer else None, document or [])
    if as_json:
        print_json(found.blend if blend else asdict(found))
    elif blend:
        typer.echo(shlex.join(found.blend))
    else:
        _print_shards(found)


def _print_shards(found: "Inspection") -> None:
    rows = [
        ("documents", found.documents),
        ("tokens", found.tokens),
        ("parts", found.parts),
        ("dtype", found.dtype),
        ("tokenizer hash", (found.tokenizer_sha256 or "no manifest")[:16]),
        ("verified", ", ".join(found.verified)),
    ]
    print_table(("shards", found.prefix.name), rows)
    typer.echo(f"--data-path {shlex.join(found.blend)}")
    for number, text in found.decoded.items():
        typer.echo(f"\ndocument {number}:\n{text}")
