"""The preprocess and inspect commands."""

import typer

commands = typer.Typer()
