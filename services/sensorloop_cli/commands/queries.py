"""The commands that search and compare recordings."""

import typer

app = typer.Typer()
