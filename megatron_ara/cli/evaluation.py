"""The eval command."""

import typer

commands = typer.Typer()
