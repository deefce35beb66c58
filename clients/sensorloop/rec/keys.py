"""Where the key for encrypted recordings comes from. No message ever quotes it."""

import os
import re
import secrets
from pathlib import Path

from sensorloop.errors import InvalidError, WrongKeyError, file_errors

KEY_BYTES = 32
KEY_VARIABLE = "SENSORLOOP_KEY"
KEY_FILE_VARIABLE = "SENSORLOOP_KEY_FILE"
_MAX_FILE_BYTES = 1024
_DIGITS = re.compile(f"[0-9A-Fa-f]{{{2 * KEY_BYTES}}}")


def load_key(path: str | os.PathLike[str] | None = None) -> bytes:
    """The key in a file, as 64 hex digits.

    Without a `path`: that in the file $SENSORLOOP_KEY_FILE, or else in $SENSORLOOP_KEY itself.
    """
    if path := path or os.environ.get(KEY_FILE_VARIABLE):
        if _DIGITS.fullmatch(str(path).strip()) and not Path(path).exists():
            raise InvalidError(f"that is a key, and not its file; put it in ${KEY_VARIABLE}")
        with file_errors(path), Path(path).open(encoding="utf-8-sig", errors="replace") as file:
            return _parsed(file.read(_MAX_FILE_BYTES), str(path))
    if text := os.environ.get(KEY_VARIABLE):
        return _parsed(text, f"${KEY_VARIABLE}")
    raise WrongKeyError(f"there is no key: set ${KEY_FILE_VARIABLE} or ${KEY_VARIABLE}")


def create_key(path: Path) -> None:
    """Writes a new key to a new file, which only its owner can read."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_SYNC
    with file_errors(path), os.fdopen(os.open(path, flags, 0o600), "w") as file:
        print(secrets.token_hex(KEY_BYTES), file=file)


def checked_key(key: bytes | None) -> bytes | None:
    if key is not None and not (isinstance(key, bytes) and len(key) == KEY_BYTES):
        raise InvalidError(f"a key is {KEY_BYTES} random bytes, as `sensorloop.load_key` gives")
    return key


def _parsed(text: str, source: str) -> bytes:
    try:
        key = bytes.fromhex(text)
    except ValueError:
        key = b""
    if len(key) != KEY_BYTES:
        raise InvalidError(
            f"{source} holds no key: that is {2 * KEY_BYTES} hex digits in ASCII, "
            "as `sensorloop keygen` writes"
        )
    return key
