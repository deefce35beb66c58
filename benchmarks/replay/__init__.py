"""Replay beside players that users write themselves."""
