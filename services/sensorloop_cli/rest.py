"""Replays over REST. Bodies and answers are the messages of replay.proto, as JSON."""

import json
from typing import Any
from urllib.parse import unquote

from sensorloop.bus.replays import Replay, Replays
from sensorloop.errors import InvalidError, NotFoundError
from sensorloop.protobuf import as_dict
from sensorloop_runtime.config import Settings

Fields = dict[str, Any]

# What each control's body has to have one of.
CONTROLS = {"seek": ("to_s", "to_ns", "by_s", "to_mark"), "rate": ("rate",)}


def answer(settings: Settings, method: str, path: str, body: bytes) -> object:
    """The body is JSON whatever its Content-Type says, since `curl -d` calls it a form."""
    parts, fields = [unquote(part) for part in path.strip("/").split("/")], _fields(body)
    with settings.connect() as loop:
        result = _route(loop.replays, method, parts, fields)
    if result is None:
        raise NotFoundError(f"there is no {method} {path}; docs/replay.md lists the calls")
    return result


def _route(replays: Replays, method: str, parts: list[str], fields: Fields) -> object:
    match method, parts:
        case "GET", ["replays"]:
            return list(map(as_dict, replays.list()))
        case "POST", ["replays"]:
            replay = replays.start(fields.pop("recording", ""), **fields)
            return {"name": replay.name}
        case _, ["replays", name, *rest] if name:
            return _steer(replays.get(name), method, rest, fields)
        case _, ["replay", *rest]:
            return _steer(replays.get(), method, rest, fields)
        case "POST", ["inject", "fault"]:
            return _steer(replays.get(), method, ["faults"], fields)
        case "POST", ["inject", kind]:
            if fields.setdefault("type", kind) != kind:
                raise InvalidError(f"the path says {kind!r}, and the body {fields['type']!r:.60}")
            return _steer(replays.get(), method, ["faults"], fields)
        case "GET" | "DELETE", ["inject", *rest]:
            return _steer(replays.get(), method, ["faults", *rest], fields)
    return None


def _steer(replay: Replay, method: str, parts: list[str], fields: Fields) -> object:
    match method, parts:
        case "GET", []:
            return as_dict(replay.status())
        case "DELETE", []:
            return as_dict(replay.stop())
        case "GET", ["report"]:
            return as_dict(replay.report())
        case "POST", ["pause" | "resume" as verb]:
            return as_dict(replay.control(**fields | {"paused": verb == "pause"}))
        case "POST", ["step"]:
            return as_dict(replay.control(step=fields))
        case "POST", ["seek" | "rate" as verb]:
            if all(fields.get(name) is None for name in CONTROLS[verb]):
                raise InvalidError(f"the body needs {' or '.join(CONTROLS[verb])}")
            return as_dict(replay.control(**fields))
        case "GET", ["faults"]:
            return list(map(as_dict, replay.status().faults))
        case "POST", ["faults"]:
            return as_dict(replay.add_fault(**fields))
        case "DELETE", ["faults"]:
            return as_dict(replay.remove_fault())
        case "DELETE", ["faults", number] if number.isdecimal() and len(number) < 20:
            return as_dict(replay.remove_fault(int(number)))
    return None


def _fields(body: bytes) -> Fields:
    try:
        fields = json.loads(body.strip() or b"{}")
    except (ValueError, RecursionError) as error:
        raise InvalidError(f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidError("the body has to be a JSON object")
    return fields
