"""Functions and classes that users name as FILE.py:NAME."""

import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sensorloop.errors import InvalidError, NotFoundError

# The folder that has been added to the path, if any.
_added: list[Path] = []


def load(name: str, folder: Path, what: str, confined: bool = False) -> Callable[..., Any]:
    """Runs the file anew. It is found from `folder`, and if `confined` only within that."""
    file, _, attribute = name.rpartition(":")
    if not (file and attribute.isidentifier() and file.isprintable()):
        raise InvalidError(f"a {what} is named as FILE.py:NAME, not as {name!r:.200}")
    path = folder / (file if file.endswith(".py") else f"{file}.py")
    if confined and (Path(file).is_absolute() or ".." in Path(file).parts):
        raise InvalidError(f"the {what} {name!r:.200} is outside {folder}")
    with blamed(f"the {what} {name}"):
        if not confined:
            _import_from(path.parent.absolute())
        defined = runpy.run_path(str(path), run_name=path.stem) if path.is_file() else None
    if defined is None:
        raise NotFoundError(f"there is no {path} for the {what} {name}")
    if not callable(found := defined.get(attribute)):
        raise NotFoundError(f"{path} has no class or function {attribute}")
    return found  # type: ignore[no-any-return]


def _import_from(folder: Path) -> None:
    """Lets a file import its neighbours, and not the last file's, which may have the same names."""
    if _added == [folder] and str(folder) in sys.path:
        return
    for old in _added:
        sys.path[:] = [entry for entry in sys.path if entry != str(old)]
        for name, module in list(sys.modules.items()):
            file, own = getattr(module, "__file__", None), old / name.partition(".")[0]
            if str(file).startswith((f"{own}.py", f"{own}/")):
                del sys.modules[name]
    # Last, so that none of them hides a library.
    _added[:] = [] if str(folder) in sys.path else [folder]
    sys.path += map(str, _added)


@contextmanager
def blamed(who: str) -> Iterator[None]:
    """Whatever the block raises becomes one line that names the place."""
    try:
        yield
    except (Exception, SystemExit) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(place.filename).name}, line {place.lineno}"
        raise InvalidError(f"{who} failed at {where}: {type(error).__name__}: {error}") from error
