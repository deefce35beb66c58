"""The settings of all services, from one YAML file and the command line."""

from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import yaml
from pydantic import BeforeValidator, Field

from sensorloop.errors import InvalidError, LimitError, file_errors
from sensorloop.job import as_job, service_of
from sensorloop.services import BUS_PORT, HTTP_PORT, default_data_folder

MAX_FILE_BYTES = 1 << 20
LOOPBACK = "127.0.0.1"

Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def _lower(value: object) -> str:
    return str(value).lower()


class EncoderConfig(pydantic.BaseModel, extra="forbid", frozen=True):
    """docs/encoder.md explains each field."""

    backend: Annotated[Literal["auto", "nvenc", "software"], BeforeValidator(_lower)] = "auto"
    gpus: list[pydantic.NonNegativeInt] | None = None
    max_sessions: int = Field(default=64, ge=1, le=4096)
    idle_seconds: float = Field(default=60, gt=0, allow_inf_nan=False)


class PreprocessConfig(pydantic.BaseModel, extra="forbid", frozen=True):
    backend: Annotated[Literal["auto", "cpu", "cuda"], BeforeValidator(_lower)] = "auto"


class RetentionConfig(pydantic.BaseModel, extra="forbid", frozen=True):
    """With no field set, nothing is ever deleted."""

    max_days: Amount | None = None
    max_gb: Amount | None = None
    keep_free_gb: Amount | None = None


class ClockLimits(pydantic.BaseModel, extra="forbid", frozen=True):
    drift_ppm: Amount = 10
    pps_spread_ns: Amount = 100
    offset_ns: Amount = 10_000


class RecorderConfig(pydantic.BaseModel, extra="forbid", frozen=True):
    """docs/recorder.md explains each field."""

    flush_seconds: float = Field(default=0.5, ge=0.01, le=1)
    min_free_gb: float | None = Field(default=None, ge=0, le=1e9)
    retention: RetentionConfig = RetentionConfig()
    clock_limits: ClockLimits = ClockLimits()
    cpus: list[Annotated[int, Field(ge=0, lt=1 << 16)]] = []
    lock_memory: bool = False
    realtime_priority: int | None = Field(default=None, ge=1, le=99)

    @property
    def min_free_bytes(self) -> int | None:
        return None if self.min_free_gb is None else round(self.min_free_gb * 1e9)


class Settings(pydantic.BaseModel, extra="forbid", frozen=True):
    """docs/services.md explains each field."""

    port: int = Field(default=BUS_PORT, ge=1, le=65535)
    http_port: int = Field(default=HTTP_PORT, ge=0, le=65535)
    data: Path = Field(default_factory=default_data_folder, validate_default=True)
    shared_memory_mib: int = Field(default=2048, ge=16, le=1 << 20)
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_lower)] = (
        "info"
    )
    encoder: EncoderConfig = EncoderConfig()
    preprocess: PreprocessConfig = PreprocessConfig()
    recorder: RecorderConfig = RecorderConfig()
    jobs: list[dict[str, Any]] | None = []
    """None for a service that `up` starts again, whose jobs are all in its store."""

    @property
    def address(self) -> str:
        return f"{LOOPBACK}:{self.port}"

    @pydantic.field_validator("data")
    @classmethod
    def _absolute(cls, data: Path) -> Path:
        try:
            return data.expanduser().resolve()
        except RuntimeError as error:
            raise ValueError(f"{data}: {error}") from None

    @pydantic.field_validator("jobs")
    @classmethod
    def _distinct(cls, jobs: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        names = Counter((service_of(job), job.name) for job in map(as_job, jobs or ()))
        for (service, name), count in names.items():
            if count > 1:
                raise ValueError(f"{count} jobs of the {service} service are called {name!r}")
        return jobs


def load_settings(path: Path | None, **overrides: object) -> Settings:
    """The file's settings, if there is one, under those `overrides` that are not None."""
    fields = read_yaml(path) if path else {}
    if path and isinstance(fields.get("data"), str):
        fields["data"] = (
            fields["data"] if fields["data"][:1] == "~" else path.parent / fields["data"]
        )
    fields |= {name: value for name, value in overrides.items() if value is not None}
    try:
        return Settings.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].removeprefix("Value error, ")
        if first["type"] == "extra_forbidden":
            section: Any = Settings
            for name in first["loc"][:-1]:
                section = section.model_fields[name].annotation
            cause = f"no such setting; there are {', '.join(section.model_fields)}"
        where = ".".join(map(str, first["loc"]))
        raise InvalidError(f"{path or 'settings'}: {where}: {cause}") from None


def read_yaml(path: Path, keep_empty: bool = False) -> dict[str, Any]:
    """The mapping in a YAML file, by default less the keys that have no value."""
    with file_errors(path), path.open("rb") as file:
        text = file.read(MAX_FILE_BYTES + 1)
    if len(text) > MAX_FILE_BYTES:
        raise LimitError(f"{path} is over the limit of {MAX_FILE_BYTES} bytes")
    try:
        content = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        starred = "alias" in f"{error.context} {error.problem}"
        cause = "a pattern that starts with * needs quotes" if starred else error.problem
        raise InvalidError(f"{path}, line {line}: {cause}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InvalidError(f"{path}: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise LimitError(f"{path} is nested too deeply") from None
    if not isinstance(content, dict | None):
        raise InvalidError(f"{path} has to hold `name: value` lines")
    return {
        str(key): value for key, value in (content or {}).items() if keep_empty or value is not None
    }


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, where PyYAML would drop the first value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"{key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# A name such as 2027-01-04 stays text.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
