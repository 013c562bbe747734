"""The chat, pairs and encoder embed commands."""

import typer

commands = typer.Typer()
