"""The run, export and eval commands."""

import typer

commands = typer.Typer()
