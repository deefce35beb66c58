"""The `osi` commands, which work on traces and need no service."""
