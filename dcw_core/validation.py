"""Validation by pydantic, with errors that name the input in one sentence."""

import dataclasses
import re
import reprlib
from functools import cache
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

Finite = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Fraction = Annotated[Finite, Field(ge=0, le=1)]
Name = Annotated[str, Field(max_length=1000)]


def validate_value[T](name: str, value: T, annotation: Any, **constraints: float) -> T:
    """Return `value` as `annotation`, or raise ValueError. `constraints` are those of `Field`."""
    try:
        validated: T = _get_adapter(annotation, **constraints).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]
        requirement = re.sub(r"^\w+ should", "must", problem["msg"])
        raise ValueError(f"{name} {requirement}, not {reprlib.repr(problem['input'])}.") from None
    return validated


def validate_fields(instance: Any) -> None:
    """Validate and convert each field of a frozen dataclass by its annotation."""
    for field in dataclasses.fields(instance):
        value = validate_value(field.name, getattr(instance, field.name), field.type)
        object.__setattr__(instance, field.name, value)


def validate_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


@cache
def _get_adapter(annotation: Any, **constraints: Any) -> TypeAdapter[Any]:
    return TypeAdapter(Annotated[annotation, Field(**constraints)])
