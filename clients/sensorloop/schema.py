"""Files that people type, checked by pydantic, with errors of one line."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import pydantic
from pydantic import BeforeValidator

from sensorloop.errors import InvalidError

M = TypeVar("M", bound=pydantic.BaseModel)


class Model(pydantic.BaseModel):
    """Keys may have capitals and dashes, and one without a value is left out."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            raise ValueError("it has to hold `name: value` lines")
        known = [field.alias or name for name, field in cls.model_fields.items()]
        fields: dict[str, Any] = {}
        for key, value in given.items():
            if (name := plain_key(key)) not in known:
                raise ValueError(f"there is no {key!r:.60}; there are {', '.join(known)}")
            if name in fields:
                raise ValueError(f"{name!r} is given twice")
            fields[name] = value
        return {name: value for name, value in fields.items() if value is not None}


def validated(model: type[M], fields: object, where: object) -> M:
    """An error starts with `where`, and the path to the field."""
    try:
        return model.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        path, cause = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        if first["type"] == "string_type" and isinstance(first["input"], bool):
            cause = "it is text, so true, false, yes, no, on and off need quotes"
        raise InvalidError(": ".join(filter(None, (str(where), path, cause)))) from None


def plain_key(key: object) -> str:
    return lower(key).replace("-", "_")


def lower(value: object) -> str:
    return str(value).strip().lower()


def listed(value: object) -> object:
    """One item stands for a list of it."""
    return value if isinstance(value, list | tuple) else [value]


Words = Annotated[tuple[str, ...], BeforeValidator(listed)]
