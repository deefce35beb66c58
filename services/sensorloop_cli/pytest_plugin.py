"""Fixtures for users' tests. pytest loads this in every project, so it imports nothing heavy."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from sensorloop.bus.connection import Connection
    from sensorloop_cli.check.results import Outcome
    from sensorloop_cli.private import PrivateServices


@pytest.fixture(scope="session")
def _sensorloop_session() -> Iterator["PrivateServices"]:
    from sensorloop_cli.private import PrivateServices

    with PrivateServices() as services:
        yield services


@pytest.fixture
def sensorloop_services(
    _sensorloop_session: "PrivateServices", monkeypatch: pytest.MonkeyPatch
) -> Iterator["PrivateServices"]:
    """All services, private and empty. `sensorloop.connect()` leads there, in children too."""
    from sensorloop.services import SERVICES

    _sensorloop_session.need(SERVICES)
    for name, value in _sensorloop_session.environment.items():
        monkeypatch.setenv(name, value)
    yield _sensorloop_session
    _sensorloop_session.reset()


@pytest.fixture
def sensorloop_loop(sensorloop_services: "PrivateServices") -> Iterator["Connection"]:
    """A connection to the private services."""
    with sensorloop_services.connect(name="the test") as loop:
        yield loop


@pytest.fixture
def sensorloop_check(
    _sensorloop_session: "PrivateServices", request: pytest.FixtureRequest, tmp_path: Path
) -> Callable[..., "Outcome"]:
    """Runs a case's file, which is found from the test's own, and fails the test if it fails."""
    from sensorloop_cli.check import cases, report, table

    def check(
        case: str | Path, settings: dict[str, Any] | None = None, *, may_fail: bool = False
    ) -> "Outcome":
        """`settings` are those of `--set`."""
        folder = tmp_path / f"check-{len(list(tmp_path.glob('check-*'))) + 1}"
        path, options = request.path.parent / case, cases.Options(settings or {})
        outcome = cases.check(path, _sensorloop_session, options, folder)
        if outcome.error:
            pytest.fail(outcome.error, pytrace=False)
        for run in outcome.runs:
            run.folder = str(folder / (run.folder or ""))
        (folder / "report.html").write_bytes(report.html([outcome]))
        if not (outcome.passed or may_fail):
            lines = outcome.cause, *table.remarks(outcome), f"report: {folder / 'report.html'}"
            pytest.fail("\n".join(lines), pytrace=False)
        return outcome

    return check
