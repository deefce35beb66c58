"""Single keys from the terminal, without Enter."""

import os
import re
import select
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

ARROWS = {"A": "up", "B": "down", "C": "right", "D": "left"}
_KEY = re.compile(r"\x1b[\[O][0-9;]*(.)|(.)", re.DOTALL)


@contextmanager
def keyboard() -> Iterator[Callable[[float], list[str]] | None]:
    """Gives what waits so many seconds for keys; None unless we have the terminal to ourselves."""
    try:
        fd = sys.stdin.fileno()
        # In the background, touching the terminal would suspend the command.
        settings = termios.tcgetattr(fd) if os.tcgetpgrp(fd) == os.getpgrp() else None
    except (OSError, ValueError, AttributeError, termios.error):
        settings = None
    if settings is None:
        yield None
        return

    def keys(seconds: float) -> list[str]:
        if not select.select([fd], [], [], seconds)[0]:
            return []
        with suppress(OSError):
            if typed := os.read(fd, 256).decode(errors="replace"):
                return [key or ARROWS.get(code, "") for code, key in _KEY.findall(typed)]
        # The terminal has gone.
        time.sleep(seconds)
        return []

    tty.setcbreak(fd)
    try:
        yield keys
    finally:
        with suppress(termios.error):
            termios.tcsetattr(fd, termios.TCSADRAIN, settings)
