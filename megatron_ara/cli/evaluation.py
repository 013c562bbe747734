"""The eval command."""

from typing import Annotated

import typer

from megatron_ara.cli import options
from megatron_ara.cli.output import JsonFlag, print_json, print_table

commands = typer.Typer()


@commands.command("eval")
def evaluate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a folder.")],
    text: Annotated[list[str], typer.Option(metavar="CORPUS", help="Score this text in bits per byte; repeatable.")],
    text_key: options.TextKey = "text",
    encoding: options.Encoding = "utf-8",
    text_unit: options.TextUnit = "line",
    as_json: JsonFlag = False,
) -> None:
    """Score a model on text."""
    from megatron_ara.common.hub import model_folder
    from megatron_ara.corpus.reader import Corpus

    corpora = {path: Corpus((path,), text_key, encoding, text_unit=text_unit) for path in text}
    for corpus in corpora.values():
        corpus.files()
    from megatron_ara.evaluation.text import bits_per_byte

    scores = bits_per_byte(model_folder(model), {path: corpus.texts() for path, corpus in corpora.items()})
    if as_json:
        print_json({"bits_per_byte": scores})
    else:
        print_table(("text", "bits per byte"), scores.items())
