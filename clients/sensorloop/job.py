"""Job descriptions, as the API, the SDK and configuration files share them."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message

from sensorloop.errors import InvalidError
from sensorloop.services import JOB_SERVICES
from sensorloop.v1.job_pb2 import Job
from sensorloop.v1.preprocess_pb2 import PreprocessChain

M = TypeVar("M", bound=Message)

# A job's name is also the name of a file, and of a recording.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,127}")
_KNOWN_FIELDS = ". Available Fields(except extensions):"


def as_job(description: Job | Mapping[str, Any]) -> Job:
    """A job with a valid name and some work, from a message or from a mapping of its fields."""
    job = description if isinstance(description, Job) else _parse(description)
    checked_job_name(job.name)
    if not job.WhichOneof("work"):
        raise InvalidError(f"the job {job.name!r} needs one of {', '.join(JOB_SERVICES)}")
    return job


def checked_job_name(name: str, what: str = "job") -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InvalidError(
            f"{name!r:.200} is no {what} name: it needs 1 to 128 letters, digits and . _ -, "
            "and starts with neither a dot nor a dash"
        )
    return name


def service_of(job: Job) -> str:
    return JOB_SERVICES[job.WhichOneof("work") or ""]


def rate_field(rate: object) -> object:
    """A replay's rate as protobuf's JSON has it, which knows no "unlimited" and no "2x"."""
    word = str(rate).strip().lower()
    if word in ("unlimited", "max", "inf", "infinity"):
        return "Infinity"
    return word.removesuffix("x") if isinstance(rate, str) else rate


def chain_fields(chain: object) -> dict[str, Any]:
    """A preprocessing chain as protobuf's JSON has it, where `temporal:` alone would mean none."""
    if not isinstance(chain, Mapping | None):
        raise InvalidError(f"a chain is a mapping of stages, not {chain!r:.200}")
    fields: dict[str, Any] = {}
    known = PreprocessChain.DESCRIPTOR.fields_by_name
    for key, value in (chain or {}).items():
        if not (field := known.get(name := str(key).lower().replace("-", "_"))):
            raise InvalidError(f"a chain has no {key!r:.60}; there are {', '.join(known)}")
        if value is None or value is True:
            fields[name] = {} if field.message_type else True
        elif not field.message_type:
            fields[name] = value
        elif isinstance(value, Mapping):
            lists = {member.name for member in field.message_type.fields if member.is_repeated}
            fields[name] = {n: _flat(v) if n in lists else v for n, v in value.items()}
        elif value is not False:
            raise InvalidError(f"{name} takes settings by name, not {value!r:.60}")
    return fields


def _flat(numbers: object) -> list[Any]:
    """Of one number, a list, or the rows of a matrix."""
    rows = numbers if isinstance(numbers, list | tuple) else [numbers]
    return [n for row in rows[:16] for n in (row if isinstance(row, list | tuple) else [row])]


def _parse(description: Mapping[str, Any]) -> Job:
    if not isinstance(description, Mapping):
        raise InvalidError(f"a job is a mapping with a name, not {description!r:.200}")
    fields = dict(description)
    # YAML reads `name: 2027` as a number, and `record:` with nothing under it as null.
    fields |= {key: str(fields[key]) for key in ("name", "host") if type(fields.get(key)) is int}
    for work in JOB_SERVICES.keys() & fields.keys():
        settings = fields[work] = fields[work] or {}
        if isinstance(settings, Mapping) and isinstance(settings.get("channels"), str):
            settings = fields[work] = {**settings, "channels": [settings["channels"]]}
        if work == "replay" and isinstance(settings, Mapping) and "rate" in settings:
            fields[work] = {**settings, "rate": rate_field(settings["rate"])}
        if work == "preprocess" and isinstance(settings, Mapping) and "chain" in settings:
            fields[work] = {**settings, "chain": chain_fields(settings["chain"])}
    record = fields.get("record")
    if isinstance(record, Mapping) and isinstance(tags := record.get("tags"), Mapping):
        fields["record"] = {**record, "tags": {n: _tag_text(n, v) for n, v in tags.items()}}
    return parse(fields, Job(), f"the job {fields.get('name', '')!r}")


def _tag_text(name: object, value: object) -> str:
    """YAML reads `car: 7` as a number, and `keep:` as null. Of 1.10 the spelling is lost."""
    if not (value is None or isinstance(value, str) or type(value) is int):
        raise InvalidError(f"the tag {name!r:.200} is text; put its value in quotes")
    return "" if value is None else str(value)


def parse(fields: Mapping[str, Any], message: M, what: str) -> M:
    """Fills in `message`. An error starts with `what`."""
    try:
        return json_format.ParseDict(dict(fields), message)
    # The last is what protobuf makes of a key that is not valid Unicode.
    except (json_format.ParseError, TypeError, AttributeError, OverflowError, SystemError) as error:
        cause, _, known = " ".join(str(error).split()).partition(_KNOWN_FIELDS)
        # It lists them as JSON spells them, and the docs as the .proto file does.
        names = re.findall(r"\w+", re.sub("[A-Z]", lambda m: f"_{m[0].lower()}", known))
        there = f"; there are {', '.join(names)}" if names else ""
        raise InvalidError(f"{what}: {cause}{there}") from None
