"""The run and export commands."""

import typer

commands = typer.Typer()
