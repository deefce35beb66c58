"""The settings of all services, from one YAML file and the command line."""

import os
import re
import socket
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit

import pydantic
import yaml
from pydantic import BeforeValidator, Field, IPvAnyAddress, SecretStr

from sensorloop import secret
from sensorloop.bus.access import Access, checked_token
from sensorloop.bus.connection import Connection
from sensorloop.channel import as_patterns
from sensorloop.errors import InvalidError, LimitError, file_errors
from sensorloop.job import as_job, service_of
from sensorloop.schema import listed, lower
from sensorloop.services import BUS_PORT, HTTP_PORT, PORTS, TOKEN_VARIABLE, default_data_folder
from sensorloop.yaml_limits import bounded
from sensorloop_runtime.guard import Tls

MAX_FILE_BYTES = 1 << 20
LOOPBACK = "127.0.0.1"
# The settings that the environment can give. Each secret can come from a file as well.
_PLAIN = {
    "listen": "SENSORLOOP_LISTEN",
    "port": PORTS["bus"][1],
    "http_port": PORTS["gateway"][1],
    "redis": "SENSORLOOP_REDIS",
    "host_name": "SENSORLOOP_HOST_NAME",
    "advertise": "SENSORLOOP_ADVERTISE",
}
_SECRETS = {"token": TOKEN_VARIABLE, "redis_password": "SENSORLOOP_REDIS_PASSWORD"}

Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def _numeric(host: object) -> str:
    return LOOPBACK if lower(host) == "localhost" else str(host).strip("[]")


class EncoderConfig(pydantic.BaseModel, extra="forbid", frozen=True):
    """docs/encoder.md explains each field."""

    backend: Annotated[Literal["auto", "nvenc", "software"], BeforeValidator(lower)] = "auto"
    gpus: list[pydantic.NonNegativeInt] | None = None
    max_sessions: int = Field(default=64, ge=1, le=4096)
    idle_seconds: float = Field(default=60, gt=0, allow_inf_nan=False)


class PreprocessConfig(pydantic.BaseModel, extra="forbid", frozen=True):
    backend: Annotated[Literal["auto", "cpu", "cuda"], BeforeValidator(lower)] = "auto"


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
    """docs/configuration.md explains each field."""

    port: int = Field(default=BUS_PORT, ge=1, le=65535)
    http_port: int = Field(default=HTTP_PORT, ge=0, le=65535)
    data: Path = Field(default_factory=default_data_folder, validate_default=True)
    shared_memory_mib: int = Field(default=2048, ge=16, le=1 << 20)
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(lower)] = (
        "info"
    )
    listen: Annotated[IPvAnyAddress, BeforeValidator(_numeric)] = IPv4Address(LOOPBACK)
    token: SecretStr = SecretStr("")
    tls: Tls | None = None
    redis: SecretStr | None = None
    redis_password: SecretStr = SecretStr("")
    host_name: str = Field(
        coerce_numbers_to_str=True, default_factory=socket.gethostname, pattern=r"^[A-Za-z0-9_.-]+$"
    )
    advertise: str = ""
    shared_channels: Annotated[list[str], BeforeValidator(listed)] = ["*"]
    encoder: EncoderConfig = EncoderConfig()
    preprocess: PreprocessConfig = PreprocessConfig()
    recorder: RecorderConfig = RecorderConfig()
    jobs: list[dict[str, Any]] | None = []
    """None for a service that `up` starts again, whose jobs are all in its store."""

    @property
    def address(self) -> str:
        """Where programs on this host find the bus."""
        return f"{self.own_host}:{self.port}"

    @property
    def host(self) -> str:
        """What other hosts call this one."""
        return f"{self.host_name}:{self.port}"

    @property
    def own_host(self) -> str:
        return LOOPBACK if self.listen.is_unspecified else self.bound_host

    @property
    def bound_host(self) -> str:
        return f"[{self.listen}]" if self.listen.version == 6 else str(self.listen)

    @property
    def redis_place(self) -> str:
        """Its address without the password."""
        parts = urlsplit(self.redis.get_secret_value() if self.redis else "")
        return parts.netloc.rpartition("@")[2] or parts.path

    @property
    def access(self) -> Access:
        """That of one service to the others."""
        token, tls = self.token.get_secret_value(), self.tls
        return Access(token, tls.authorities(), tls.server_name()) if tls else Access(token)

    def connect(self, **options: Any) -> Connection:
        return Connection(self.address, access=self.access, **options)

    @pydantic.field_serializer("token", "redis", "redis_password", when_used="json")
    def _revealed(self, value: SecretStr | None) -> str | None:
        """JSON goes only down the pipe from `up` to a service."""
        return None if value is None else value.get_secret_value()

    @pydantic.field_validator("token")
    @classmethod
    def _usable(cls, token: SecretStr) -> SecretStr:
        return token and SecretStr(checked_token(token.get_secret_value()))

    @pydantic.field_validator("advertise")
    @classmethod
    def _dialable(cls, address: str) -> str:
        address = address.strip()
        with suppress(ValueError):
            return f"[{IPv6Address(address.strip('[]'))}]"
        if not re.fullmatch(r"[A-Za-z0-9_.-]*", address) or address == "0.0.0.0":
            raise ValueError("it is this host's name or IP address, without a port")
        return address

    @pydantic.field_validator("shared_channels")
    @classmethod
    def _patterns(cls, patterns: list[str]) -> list[str]:
        return patterns and as_patterns(patterns)

    @pydantic.field_validator("redis")
    @classmethod
    def _url(cls, redis: SecretStr | None) -> SecretStr | None:
        if not redis:
            return None
        url = redis.get_secret_value().strip()
        url = url if "://" in url else f"redis://{url}"
        # The error of a part that is amiss would quote it, and it may be half a password.
        with suppress(ValueError):
            parts = urlsplit(url)
            on_tcp = parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0
            cut_short = parts.netloc and "@" in url.partition(parts.netloc)[2]
            if (on_tcp or parts.scheme == "unix") and not cut_short:
                return SecretStr(url)
        raise ValueError(
            "it is HOST:PORT, or a URL that starts with redis://, rediss:// or unix://"
        )

    @pydantic.model_validator(mode="after")
    def _guarded(self) -> Self:
        if not (self.listen.is_loopback or self.token):
            raise ValueError(
                f"to listen on {self.listen} takes a token: set token_file or ${TOKEN_VARIABLE}"
            )
        return self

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
        names = Counter((service_of(j), j.name, j.host) for j in map(as_job, jobs or ()))
        for (service, name, _), count in names.items():
            if count > 1:
                raise ValueError(f"{count} jobs of the {service} service are called {name!r}")
        return jobs


def load_settings(path: Path | None, **overrides: object) -> Settings:
    """The file's settings, under the environment's, under those `overrides` that are not None."""
    fields = _from_file(path) if path else {}
    fields |= _from_environment()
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
                section = next(iter(get_args(section)), section)
            cause = f"no such setting; there are {', '.join(section.model_fields)}"
        where = ".".join(map(str, first["loc"]))
        parts = str(path or "settings"), where, cause
        raise InvalidError(": ".join(filter(None, parts))) from None


def _from_file(path: Path) -> dict[str, Any]:
    def near(value: object) -> Any:
        return path.parent / value if isinstance(value, str) and value[:1] != "~" else value

    written = read_yaml(path, keep_empty=True)
    fields = {name: value for name, value in written.items() if value is not None}
    # Or the services would run without one, for all users of the host.
    if {"token", "token_file"} & written.keys() and not (
        fields.get("token") or fields.get("token_file")
    ):
        raise InvalidError(f"{path}: the token is empty; one that starts with # or & needs quotes")
    if "data" in fields:
        fields["data"] = near(fields["data"])
    if isinstance(tls := fields.get("tls"), dict):
        fields["tls"] = {name: near(value) for name, value in tls.items()}
    for name in _SECRETS:
        if (file := fields.pop(f"{name}_file", None)) is not None:
            fields[name] = secret.from_file(Path(near(str(file))), f"{name}_file")
    return fields


def _from_environment() -> dict[str, Any]:
    fields: dict[str, Any] = {name: os.environ.get(variable) for name, variable in _PLAIN.items()}
    fields |= {name: secret.from_environment(variable) for name, variable in _SECRETS.items()}
    files = {name: os.environ.get(f"SENSORLOOP_TLS_{name.upper()}") for name in Tls.model_fields}
    fields["tls"] = {name: file for name, file in files.items() if file}
    return {name: value for name, value in fields.items() if value}


def read_small(path: Path) -> bytes:
    with file_errors(path), path.open("rb") as file:
        text = file.read(MAX_FILE_BYTES + 1)
    if len(text) > MAX_FILE_BYTES:
        raise LimitError(f"{path} is over the limit of {MAX_FILE_BYTES} bytes")
    return text


def read_yaml(path: Path, keep_empty: bool = False) -> dict[str, Any]:
    """The mapping in a YAML file, by default less the keys that have no value."""
    content = yaml_value(read_small(path), path)
    if not isinstance(content, dict | None):
        raise InvalidError(f"{path} has to hold `name: value` lines")
    return {
        str(key): value for key, value in (content or {}).items() if keep_empty or value is not None
    }


def yaml_value(text: bytes, origin: object) -> Any:
    """An error starts with `origin`."""
    try:
        return yaml.load(bounded(text), _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = error.problem
        if "alias" in f"{error.context} {error.problem}":
            cause = "a pattern that starts with * needs quotes"
        elif re.search(r"\btag (handle )?'", str(cause)):
            # PyYAML would quote it, and it may be a password.
            cause = "a value that starts with ! needs quotes"
        elif r"'\t'" in str(cause):
            cause = "YAML takes spaces, and no tabs"
        elif (at := text.find("\N{NO-BREAK SPACE}".encode())) >= 0:
            number = text.count(b"\n", 0, at) + 1
            cause = f"{cause}; line {number} has a no-break space, which YAML takes for a letter"
        raise InvalidError(f"{origin}, line {line}: {cause}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InvalidError(f"{origin}: {' '.join(str(error).split())}") from None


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

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        """050 stays text as 080 does, and not octal. A field of numbers reads it as 50."""
        padded = re.fullmatch(r"[-+]?0[\d_]+", node.value)
        return str(node.value) if padded else self.construct_yaml_int(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, TypeError):
            # The error would quote the value, and that may be a password.
            problem = f"the value is no {node.tag.rpartition(':')[2]}; put text in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
# A name such as 2027-01-04 stays text.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
