"""Libraries that only an extra installs."""

from collections.abc import Iterator
from contextlib import contextmanager

from sensorloop.errors import Error


@contextmanager
def extra(name: str, purpose: str) -> Iterator[None]:
    """Around an import: turns its failure into a message that names the extra."""
    try:
        yield
    except ImportError as error:
        cure = f"pip install 'sensorloop[{name}]'"
        raise Error(f"{purpose} needs {error.name}, from the extra {name!r}: {cure}") from None
