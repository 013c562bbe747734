"""The run and export commands."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from megatron_ara.cli.evaluation import print_run_scores
from megatron_ara.cli.options import Overrides, RecipeFile
from megatron_ara.cli.output import JsonFlag, print_json, print_table
from megatron_ara.common.errors import UserError
from megatron_ara.common.progress import note

if TYPE_CHECKING:
    from megatron_ara.config.recipe import Recipe

STOPPED = 3  # exit status: saved and left before the end

commands = typer.Typer()


@commands.command()
def run(
    recipe: RecipeFile,
    overrides: Overrides = None,
    only: Annotated[
        str | None,
        typer.Option(
            metavar="STEP",
            help="clean, extend-tokenizer, preprocess, init-embeddings, prepare (those four),"
            " pretrain, sft, align, export, eval or report.",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run every step of a recipe. The same command again goes on where it stopped."""
    from megatron_ara.config.load import load_recipe

    run_recipe(partial(load_recipe, recipe, overrides or ()), only, as_json)


def run_recipe(load: "Callable[[], Recipe]", only: str | None, as_json: bool) -> None:
    try:
        recipe = load()  # before torch, so that a slip of the pen is told at once
    except UserError:
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            raise
        from megatron_ara.engine.world import join_world

        with join_world():  # so that one rank says it for all
            raise

    from megatron_ara.pipeline import run as pipeline

    try:
        outcome = pipeline.run(recipe, only)
    except KeyboardInterrupt:
        note("Stopped. What was finished or saved is kept, and the same command goes on from there.")
        raise
    if as_json and os.environ.get("RANK", "0") == "0":
        print_json(vars(outcome) | {"scores": [model.to_json() for model in outcome.scores]})
    elif outcome.model:
        if outcome.comparison:
            _print_comparison(outcome.comparison["languages"])
        for section, sources in outcome.held_out.items():
            _print_held_out(section, sources)
        if outcome.scores:
            print_run_scores(outcome.scores)
        typer.echo(f"The model is in {outcome.model}")
    # torchrun with restarts takes any other status for a fault, and would train on.
    if not outcome.finished and not int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        raise typer.Exit(STOPPED)


def _print_held_out(section: str, sources: dict[str, Any]) -> None:
    rows = [
        (source, measure.replace("_", " "), values.get("before"), values.get("after"))
        for source, measures in sources.items()
        for measure, values in measures.items()
    ]
    if rows:
        print_table((section, "", "before", "after"), rows, "On held-out rows")


def _print_comparison(languages: dict[str, Any]) -> None:
    columns = [(measure, when) for measure in ("tokens_per_word", "bits_per_byte") for when in ("before", "after")]
    header = ["language", "bytes", *(f"{measure.replace('_', ' ')}\n{when}" for measure, when in columns)]
    rows = [
        (name, row["bytes"], *(row[measure].get(when) for measure, when in columns)) for name, row in languages.items()
    ]
    print_table(header, rows, "On held-out text; lower is better")


@commands.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run's folder, for its newest checkpoint, or one checkpoint.")],
    out: Annotated[Path, typer.Option(metavar="DIR")],
    kind: Annotated[Literal["hf", "megatron", "peft"], typer.Option("--format")] = "hf",
) -> None:
    """Write a checkpoint as a Hugging Face model, for a stock Megatron GPTModel, or as a PEFT adapter. Needs no GPU."""
    from megatron_ara.pipeline.folder import find_checkpoint
    from megatron_ara.pipeline.tracks import export_checkpoint

    export_checkpoint(find_checkpoint(run), out, kind)
    typer.echo(f"The model is in {out}")
