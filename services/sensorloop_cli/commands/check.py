"""The command that tests an algorithm against a drive."""

import typer

app = typer.Typer()
