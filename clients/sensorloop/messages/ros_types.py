"""The types of ROS messages, from their definitions.

rosbags parses the text. Its type store is not used, since that turns definitions into code.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple

from sensorloop.channel import Schema
from sensorloop.errors import DecodeError
from sensorloop.extras import extra

MAX_DEPTH = 32
ANY_COUNT = -1
NUMBERS = {
    "bool": "?",
    "byte": "B",
    "char": "B",
    "float32": "f",
    "float64": "d",
    **{f"int{8 << n}": code for n, code in enumerate("bhiq")},
    **{f"uint{8 << n}": code for n, code in enumerate("BHIQ")},
}
"""With their letters in `struct` and in NumPy."""

_SEPARATOR = "=" * 80 + "\n"
# In ROS 1 a constant's text is the rest of its line, which rosbags may take for a number.
_UNQUOTED = re.compile(r'(?m)^([ \t]*string[ \t]+\w+[ \t]*=)[ \t]*+([^"\\\n]*)$')
_TIME, _DURATION = "builtin_interfaces/msg/Time", "builtin_interfaces/msg/Duration"
_HEADER = "std_msgs/msg/Header"
# What rosbags calls the four shapes of a field.
_BASE, _NAME, _ARRAY, _SEQUENCE = range(1, 5)
# Bags from before ROS 2 Iron store no definitions, and rosbags knows only the standard ones.
_DRIVERS = {
    "velodyne_msgs/msg/VelodyneScan": "std_msgs/Header header\nVelodynePacket[] packets",
    "velodyne_msgs/msg/VelodynePacket": "builtin_interfaces/Time stamp\nuint8[1206] data",
    "ouster_sensor_msgs/msg/PacketMsg": "uint8[] buf",
}


class Field(NamedTuple):
    name: str
    type: "str | RosType"
    """One of NUMBERS, "string", or a message."""
    length: int | None
    """None for one value, ANY_COUNT for a sequence, or else the size of an array."""


class RosType:
    def __init__(self, name: str, fields: list[Field], constants: Mapping[str, Any]) -> None:
        self.name, self.fields, self.constants = name, fields, constants
        inner = [field.type.depth for field in fields if isinstance(field.type, RosType)]
        self.depth: int = 1 + max(inner, default=0)


def full_name(name: str) -> str:
    """ROS 2's spelling: sensor_msgs/msg/Imu for sensor_msgs/Imu."""
    return name.replace("/", "/msg/") if name.count("/") == 1 else name


@lru_cache(maxsize=256)
def ros_type(schema: Schema, ros1: bool) -> RosType:
    """Without definitions in `schema`, the name has to be that of a standard type."""
    name, resolved = full_name(schema.name), dict[str, RosType]()
    definitions = _parsed(schema) if schema.data else {}

    def resolve(name: str, path: tuple[str, ...]) -> RosType:
        if name in path or len(path) + getattr(resolved.get(name), "depth", 1) > MAX_DEPTH:
            raise DecodeError(f"{name} holds itself, or is nested more than {MAX_DEPTH} deep")
        if name in resolved:
            return resolved[name]
        if ros1 and name in (_TIME, _DURATION):
            unit = "uint32" if name == _TIME else "int32"
            return RosType(name, [Field("sec", unit, None), Field("nanosec", unit, None)], {})
        if not (definition := definitions.get(name) or _known(ros1).get(name)):
            raise DecodeError(f"the recording has no definition of {name!s:.200}")
        constants, members = definition
        fields = [member(field, description, (*path, name)) for field, description in members]
        resolved[name] = RosType(name, fields, {key: value for key, _, value in constants})
        return resolved[name]

    def member(name: str, description: Any, path: tuple[str, ...]) -> Field:
        (shape, what), length = description, None
        if shape in (_ARRAY, _SEQUENCE):
            length, (shape, what) = what[1] if shape == _ARRAY else ANY_COUNT, what[0]
        if description[0] == _ARRAY and not (isinstance(length, int) and 0 <= length < 1 << 31):
            raise DecodeError(f"{path[-1]} has an array of length {length!r:.40}")
        if not re.fullmatch(r"[A-Za-z]\w*", name):
            raise DecodeError(f"{path[-1]} has a field called {name!r:.60}")
        if shape == _NAME:
            return Field(name, resolve(what, path), length)
        if what[0] not in (*NUMBERS, "string"):
            raise DecodeError(f"{path[-1]} has a {what[0]}, which is not supported")
        return Field(name, "int8" if ros1 and what[0] == "byte" else what[0], length)

    return resolve(name, ())


def known_schema(name: str, encoding: str) -> Schema | None:
    """A standard type, or a lidar driver's, with its definitions as ros1msg or ros2msg."""
    ros1 = encoding == "ros1msg"
    try:
        return Schema(name, encoding, definition_of(ros_type(Schema(name), ros1), ros1))
    except DecodeError:
        return None


def as_ros2(kind: RosType) -> RosType:
    """A ROS 1 type with ROS 2's header and times, whose fields are among those of ROS 1's."""

    @cache
    def converted(kind: RosType) -> RosType:
        if kind.name in (_HEADER, _TIME, _DURATION):
            return ros_type(Schema(kind.name), False)
        fields = [
            field._replace(type=converted(field.type)) if isinstance(field.type, RosType) else field
            for field in kind.fields
        ]
        return RosType(kind.name, fields, kind.constants)

    return converted(kind)


def definition_of(kind: RosType, ros1: bool) -> bytes:
    """The fields of a type and of all that it holds, as bags store them."""
    built_in = {_TIME: "time", _DURATION: "duration"} if ros1 else {}
    types = [kind]

    def lines(kind: RosType) -> Iterator[str]:
        for name, member, length in kind.fields:
            if isinstance(member, RosType):
                if member not in types and member.name not in built_in:
                    types.append(member)
                member = built_in.get(member.name, member.name.replace("/msg/", "/"))
            yield f"{member}{ {None: '', ANY_COUNT: '[]'}.get(length, f'[{length}]') } {name}\n"

    text = ""
    for each in types:
        text += "" if each is kind else f"{_SEPARATOR}MSG: {each.name.replace('/msg/', '/')}\n"
        text += "".join(lines(each))
    return text.encode()


def _parsed(schema: Schema) -> dict[str, Any]:
    with extra("ros", "decoding ROS messages"):
        from rosbags.typesys import get_types_from_idl, get_types_from_msg
    text = schema.data.decode("utf-8-sig", "replace").replace("\r\n", "\n")
    if schema.encoding == "ros1msg":
        text = _UNQUOTED.sub(r'\1"\2"', text)
    try:
        if schema.encoding != "ros2idl":
            return get_types_from_msg(text, schema.name)
        files = filter(str.strip, re.split(rf"(?m)^{_SEPARATOR}IDL: .*\n", text))
        return {name: kind for file in files for name, kind in get_types_from_idl(file).items()}
    except Exception:
        # The parser raises whatever it runs into, and quotes all of the text.
        raise DecodeError(
            f"the definition of {schema.name!s:.200} is no valid {schema.encoding or 'ros2msg'}"
        ) from None


@cache
def _known(ros1: bool) -> dict[str, Any]:
    with extra("ros", "decoding ROS messages"):
        from rosbags.typesys import Stores, get_types_from_msg, get_typestore
    known = dict(get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE).fielddefs)
    for name, text in _DRIVERS.items():
        known |= get_types_from_msg(text, name)
    return known
