"""Pipelines over many recordings."""
