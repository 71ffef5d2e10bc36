"""Declares a keyword once, with its check and its help, for Python, flags and TOML alike."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from exlkit.util.errors import ExlkitError, did_you_mean, short_repr

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, slots=True)
class ValueType:
    """The values that a keyword takes.

    `accept` and `parse` raise ValueError for any other value.
    """

    expected: str  # completes "... should be", in an error
    accept: Callable[[Any], Any]  # checks a Python value and returns its normal form
    parse: Callable[[str], Any] | None  # reads a flag's text; None for a switch, which has none
    metavar: str = ""
    repeats: bool = False  # whether the flag may be given several times, to make a list

    def check(self, name: str, value: Any) -> Any:
        """Return the value in its normal form, or raise an error that names the keyword."""
        try:
            return self.accept(value)
        except (ValueError, OverflowError):
            raise ExlkitError(
                f"{name} is {short_repr(value)}, and should be {self.expected}."
            ) from None


def require(condition: bool) -> None:
    """Reject a value from inside an `accept` function, unless the condition holds."""
    if not condition:
        raise ValueError


def is_integer(value: object) -> bool:
    """Return whether a value is a Python or NumPy integer. A bool is not."""
    # Asking an abstract class is slow, and every token of a prompt comes through here.
    if type(value) is int:
        return True
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def integer(least: int, most: int | None = None) -> ValueType:
    """Return the type of the whole numbers within these bounds, which are inclusive."""

    def accept(value: Any) -> int:
        require(is_integer(value))
        require(value >= least)
        require(most is None or value <= most)
        return int(value)

    bounds = f"of {least} or more" if most is None else f"from {least} to {most}"
    return ValueType(f"a whole number {bounds}", accept, int, "N")


def number(expected: str, condition: Callable[[float], bool] = lambda _: True) -> ValueType:
    """Return the type of the finite numbers that meet a condition, which `expected` words."""

    def accept(value: Any) -> float:
        require(isinstance(value, numbers.Real) and not isinstance(value, bool))
        require(math.isfinite(value) and condition(value))
        return float(value)

    return ValueType(expected, accept, float, "X")


def one_of(*choices: str | int) -> ValueType:
    """Return the type of a fixed list of strings, or of integers."""
    choice_type = type(choices[0])

    def accept(value: Any) -> Any:
        require(type(value) is choice_type and value in choices)
        return value

    names = [str(choice) for choice in choices]
    return ValueType(f"one of {', '.join(names)}", accept, choice_type, "|".join(names))


def _accept_switch(value: Any) -> bool:
    require(isinstance(value, bool))
    return bool(value)


def _accept_text(value: Any) -> str:
    require(isinstance(value, str))
    return str(value)


SWITCH = ValueType("true or false", _accept_switch, None)
TEXT = ValueType("a string", _accept_text, str, "TEXT")


def keyword(
    value_type: ValueType,
    help_text: str,
    *,
    default: Any = None,
    short: str | None = None,
    python_only: bool = False,
) -> Any:
    """Declare a dataclass field as a keyword. `short` is its short flag, such as "-n".

    A keyword that is `python_only` has no flag, and cannot be set from a file or over HTTP.
    """
    metadata = {
        "value_type": value_type,
        "help": help_text,
        "short": short,
        "python_only": python_only,
    }
    return dataclasses.field(default=default, metadata=metadata)


def check_keywords(instance: Any) -> None:
    """Check and normalise each field of a frozen dataclass of keywords. None takes the default."""
    names = instance.__dataclass_fields__
    set_keywords(instance, {name: getattr(instance, name) for name in names})


def set_keywords(instance: Any, values: Mapping[str, Any]) -> None:
    """Check and set some values in a frozen dataclass of keywords that is not yet in use."""
    _check_names(instance, values)
    for name, value in values.items():
        field = instance.__dataclass_fields__[name]
        value_type = field.metadata["value_type"]
        checked = field.default if value is None else value_type.check(name, value)
        object.__setattr__(instance, name, checked)


def keyword_fields(cls: Any) -> list[dataclasses.Field[Any]]:
    """Return the keywords that flags, files and HTTP requests may set."""
    return [field for field in dataclasses.fields(cls) if not field.metadata["python_only"]]


def keyword_names(cls: Any) -> list[str]:
    """Return the names of the keywords that flags, files and HTTP requests may set."""
    return [field.name for field in keyword_fields(cls)]


def from_keywords(cls: type[T], values: Mapping[str, Any]) -> T:
    """Build a dataclass of keywords. An unknown name raises, with the nearest known one."""
    _check_names(cls, values)
    return cls(**values)


def _check_names(cls: Any, values: Mapping[str, Any]) -> None:
    known = cls.__dataclass_fields__
    for name in values:
        if name not in known:
            raise ExlkitError(f"There is no option named {name}. {did_you_mean(name, known)}")
