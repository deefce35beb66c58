"""Simulators, as channels on the bus. docs/bridges.md shows how to add one."""
