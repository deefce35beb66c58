"""From the command's words to inputs, each with a name for its folder of results."""

import glob
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from sensorloop.errors import Error, InvalidError, NotFoundError
from sensorloop.formats.names import distinct
from sensorloop.rec.mapped import numbered_segments, rec_files
from sensorloop.rec.parts import is_part_file

MAX_NAME_BYTES = 200


def inputs_of(words: Iterable[str], out: Path, reserved: Collection[str]) -> dict[str, Path]:
    """A name is the file's own, after as much of its path as tells it from its namesakes."""
    found: dict[str, Path] = {}
    for path in (path for word in words for path in _paths(word, out)):
        found.setdefault(os.path.realpath(path), path)
    paths = found.values()
    namesakes = defaultdict(list)
    for path in paths:
        namesakes[path.name].append(path)
    tops = {name: os.path.commonpath([p.parent for p in some]) for name, some in namesakes.items()}
    names = ("_".join(path.relative_to(tops[path.name]).parts) for path in paths)
    short = (os.fsdecode(os.fsencode(name)[-MAX_NAME_BYTES:]) for name in names)
    return dict(zip(distinct([*reserved, *short])[len(reserved) :], paths, strict=True))


def _paths(word: str, out: Path) -> Iterator[Path]:
    is_pattern = glob.has_magic(word) and not os.path.lexists(word)
    names = glob.glob(os.path.expanduser(word), recursive=True) if is_pattern else [word]  # noqa: PTH111, PTH207
    paths = [Path(os.path.abspath(name)) for name in sorted(names)]  # noqa: PTH100 (a link keeps its name)
    # A second run would find what the first has made.
    paths = [path for path in paths if not (is_pattern and path.resolve().is_relative_to(out))]
    if not paths:
        raise NotFoundError(f"nothing matches {word}")
    for path in paths:
        for each in _recordings_in(path) or [path]:
            if each.resolve().is_relative_to(out) or out.is_relative_to(each.resolve()):
                raise InvalidError(f"the input {each} and the results in {out} hold one another")
            yield each


def _recordings_in(folder: Path) -> list[Path]:
    """Those of a folder that is a collection of them, and not one recording's segments."""
    with suppress(Error):
        if folder.is_dir() and not _is_recording(folder):
            within = (p for p in sorted(folder.iterdir()) if p.is_dir() and _is_recording(p))
            return list(dict.fromkeys([*rec_files(folder), *within]))
    return []


def _is_recording(folder: Path) -> bool:
    return bool(numbered_segments(folder)) or any(map(is_part_file, rec_files(folder)))
