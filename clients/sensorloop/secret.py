"""Where tokens and passwords come from. No message ever quotes one."""

import os
from pathlib import Path

from sensorloop.errors import InvalidError, file_errors

_MAX_CHARACTERS = 4096


def from_environment(variable: str) -> str:
    """What is in the file $VARIABLE_FILE, or else in $VARIABLE itself; empty with neither."""
    if path := os.environ.get(f"{variable}_FILE"):
        return from_file(Path(path), f"${variable}_FILE")
    return os.environ.get(variable, "").strip()


def from_file(path: Path, setting: str) -> str:
    """Errors name the `setting` and not the path, which may be the secret, given by mistake."""
    what = f"the file in {setting}"
    with file_errors(what), path.expanduser().open(encoding="utf-8-sig", errors="replace") as file:
        secret = file.read(_MAX_CHARACTERS).strip()
    if not secret:
        raise InvalidError(f"{what} is empty")
    return secret
