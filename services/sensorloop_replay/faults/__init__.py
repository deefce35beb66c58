"""Faults: what alters a replay's samples, and when."""
