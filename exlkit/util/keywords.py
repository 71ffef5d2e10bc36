"""Declares a keyword once, with its check and its help, for Python, flags and TOML alike."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from exlkit.util.errors import ExlkitError, shown, suggestion

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, slots=True)
class Kind:
    """`accept` normalises a value and `parse` reads one from a flag. Both raise ValueError."""

    expected: str
    accept: Callable[[Any], Any]
    parse: Callable[[str], Any] | None  # None for a switch, which takes no value
    metavar: str = ""
    repeats: bool = False

    def check(self, name: str, value: Any) -> Any:
        try:
            return self.accept(value)
        except (ValueError, OverflowError):
            raise ExlkitError(f"{name} is {shown(value)}, and should be {self.expected}.") from None


def require(holds: bool) -> None:
    if not holds:
        raise ValueError


def is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def whole(least: int, most: int | None = None) -> Kind:
    def accept(value: Any) -> int:
        require(is_whole(value) and least <= value and (most is None or value <= most))
        return int(value)

    bounds = f"of {least} or more" if most is None else f"from {least} to {most}"
    return Kind(f"a whole number {bounds}", accept, int, "N")


def number(expected: str, holds: Callable[[float], bool] = lambda _: True) -> Kind:
    def accept(value: Any) -> float:
        require(isinstance(value, numbers.Real) and not isinstance(value, bool))
        require(math.isfinite(value) and holds(value))
        return float(value)

    return Kind(expected, accept, float, "X")


def one_of(*choices: str | int) -> Kind:
    parse = type(choices[0])

    def accept(value: Any) -> Any:
        require(type(value) is parse and value in choices)
        return value

    names = [str(choice) for choice in choices]
    return Kind(f"one of {', '.join(names)}", accept, parse, "|".join(names))


def _accept_switch(value: Any) -> bool:
    require(isinstance(value, bool))
    return bool(value)


def _accept_text(value: Any) -> str:
    require(isinstance(value, str))
    return str(value)


SWITCH = Kind("true or false", _accept_switch, None)
TEXT = Kind("a string", _accept_text, str, "TEXT")


def keyword(kind: Kind, help_text: str, *, default: Any = None, short: str | None = None) -> Any:
    return dataclasses.field(
        default=default, metadata={"kind": kind, "help": help_text, "short": short}
    )


def check_keywords(instance: Any) -> None:
    """Checks and normalises a frozen dataclass of `keyword` fields. None means the default."""
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name)
        checked = (
            field.default if value is None else field.metadata["kind"].check(field.name, value)
        )
        object.__setattr__(instance, field.name, checked)


def keyword_names(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


def from_keywords(cls: type[T], values: Mapping[str, Any]) -> T:
    known = keyword_names(cls)
    for name in values:
        if name not in known:
            raise ExlkitError(f"There is no option named {name}. {suggestion(name, known)}")
    return cls(**values)
