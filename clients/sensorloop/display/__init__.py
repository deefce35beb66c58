"""Samples as the messages that Foxglove and Lichtblick display, for `view` and for MCAP files."""

from sensorloop.extras import extra

with extra("view", "showing samples in Foxglove's types"):
    import foxglove  # noqa: F401
