"""Samples between processes on one host."""
