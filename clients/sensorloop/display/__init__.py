"""Samples for people to look at: as Foxglove's messages, or drawn over a camera's frames."""
