"""The extend-tokenizer and fertility commands."""

import typer

commands = typer.Typer()
