"""The clean command."""

import typer

commands = typer.Typer()
