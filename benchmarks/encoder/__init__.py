"""Cameras with exact labels, from a simulator to a client."""
