import itertools

import pytest

import sensorloop


@pytest.fixture
def imported(tmp_path):
    """Imports sources, and gives the recording and the report."""
    numbers = itertools.count()

    def run(*sources, **options):
        out = tmp_path / f"imported{next(numbers)}.rec"
        report = sensorloop.import_files(sources, out, seal=False, **options)
        recording = sensorloop.Recording(out)
        assert report.channels == {s.channel.name: s.count for s in recording.summary()}
        return recording, report

    return run
