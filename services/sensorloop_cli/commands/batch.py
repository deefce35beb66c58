"""The command that runs a pipeline over many recordings."""

import typer

app = typer.Typer()
