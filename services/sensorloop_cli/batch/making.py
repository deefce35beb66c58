"""The steps that make files of their input."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from sensorloop.errors import InvalidError
from sensorloop.schema import Words
from sensorloop_cli.batch.step import File, Files, Outcome, Step, Work


class Import(Step):
    kind: ClassVar[str] = "import"

    also: Files = ()
    channel: str = ""
    offset: float = Field(default=0, ge=-9e9, le=9e9)
    fps: float | None = None
    time_column: str = ""
    time_format: str = ""
    raw_layout: str = ""
    compress: bool = False
    seal: bool = True

    def run(self, work: Work) -> Outcome:
        from decimal import Decimal

        from sensorloop.formats.importers.source import Source
        from sensorloop.formats.importing import import_files

        offset_ns, out = round(Decimal(str(self.offset)).scaleb(9)), work.file("rec")
        table = self.time_column, self.time_format
        source = Source(work.input, offset_ns, self.channel, self.fps, *table, self.raw_layout)
        report = import_files([source, *self.also], out, compress=self.compress, seal=self.seal)
        values = {"samples": report.samples, "skipped": report.skipped.total()}
        return Outcome(values, out, report=report.as_dict() | {"files": [out.name]})


class Encode(Step):
    kind: ClassVar[str] = "encode"

    channel: Words = ()
    fps: float | None = None
    palette: File | None = None
    profile: str = ""
    codec: str = ""
    qp: int | None = None
    bit_rate: int | None = None
    gop: int | None = None
    quality: int | None = None
    preset: str = ""
    backend: str = ""
    lossy: bool = False

    def prepare(self) -> Iterable[Path]:
        from sensorloop.job import parse
        from sensorloop.v1.encoder_pb2 import EncodeSettings
        from sensorloop_encoder.plan import Plan

        Plan.of(parse(self._settings(), EncodeSettings(), "the encoder's settings"))
        return ()

    def run(self, work: Work) -> Outcome:
        from sensorloop_cli.encode import encode

        out = work.file("rec")
        made = encode(
            work.input, out, self.channel, self.fps, self.palette, self._settings(), False
        )
        return Outcome({"frames": made.frames.total(), "bytes": made.sizes.total()}, out)

    def _settings(self) -> dict[str, Any]:
        others = {*Step.model_fields, "channel", "fps", "palette"}
        return self.model_dump(exclude=others, exclude_defaults=True)


class Preprocess(Step):
    kind: ClassVar[str] = "preprocess"
    short: ClassVar[str] = "config"

    config: File | None = None
    calibration: File | None = None
    channel: Words = ()
    labels: bool = False
    backend: str = "auto"

    def prepare(self) -> Iterable[Path]:
        from sensorloop_cli.preprocess.command import plan_for

        lens = plan_for(self.config, self.calibration, self.labels).lens
        return [Path(lens.origin)] if lens else []

    def run(self, work: Work) -> Outcome:
        from sensorloop_cli.preprocess.command import plan_for, preprocess

        plan, out = plan_for(self.config, self.calibration, self.labels), work.file("rec")
        made = preprocess(work.input, out, plan, [*self.channel], self.backend, False)
        return Outcome({"samples": made.counts.total(), "skipped": made.skipped}, out)


class Export(Step):
    kind: ClassVar[str] = "export"
    short: ClassVar[str] = "format"

    format: str
    channel: Words = ()
    fps: float | None = None
    overlay: Words = ()
    extra_topics: bool | None = None

    def prepare(self) -> Iterable[Path]:
        self._ending()
        return ()

    def run(self, work: Work) -> Outcome:
        from sensorloop.formats.exporting import export

        out = work.file(self._ending())
        options: dict[str, Any] = {"extra_topics": self.extra_topics, "overlay": self.overlay}
        report = export(work.input, out, self.channel, rate_hz=self.fps, **options)
        names = {"files": [Path(file).name for file in report.files]}
        values = {"samples": report.samples, "skipped": report.skipped.total()}
        return Outcome(values, out if out.exists() else None, report=report.as_dict() | names)

    def _ending(self) -> str:
        from sensorloop.formats.exporting import FORMATS

        word = self.format.lower().removeprefix(".")
        for name, (endings, _) in FORMATS.items():
            if f".{word}" in endings or word == name:
                return word if f".{word}" in endings else endings[0][1:]
        raise InvalidError(f"unknown format {self.format!r:.60}; choose from {', '.join(FORMATS)}")
