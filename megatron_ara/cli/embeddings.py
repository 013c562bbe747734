"""The init-embeddings command."""

import typer

commands = typer.Typer()
