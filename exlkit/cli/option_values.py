"""Reads an option's name and value as people, spreadsheets and pandas write them.

Nothing here opens a file, so a batch's input cannot make exlkit read one.
"""

import ast
import functools
import json
import logging
import math
import re
import unicodedata
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

from exlkit.generation.options import Options
from exlkit.util.errors import RequestError, errors_as, short_repr
from exlkit.util.keywords import TEXT, ValueType, keyword_fields

VALUE_TYPES: dict[str, ValueType] = {
    field.name: field.metadata["value_type"] for field in keyword_fields(Options)
}

_TRUE = ("true", "on", "yes", "1", "1.0", "1,0")
_FALSE = ("false", "off", "no", "0", "0.0", "0,0")
# What pandas, R and Python write for a missing number.
_MISSING = ("", "nan", "na", "n/a", "<na>", "none", "null")
# Those of the above that nobody means as text.
_MISSING_TEXT = ("NaN", "nan", "NA", "<NA>")
# Three digits after the mark may be decimals or thousands, depending on the writer's country.
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,' ])\d{3}(\1\d{3})*")
# Excel shows a number from here on with an exponent, and saves only the digits that it shows.
_ROUNDED_BY_EXCEL = 10**11
_EXACT_IN_A_FLOAT = 2**53
_MAX_EXPONENT = 30  # no option is larger, and 1e999999999 would take minutes to expand
# Python would join the items of ['a' 'b'], which is how NumPy prints an array, into one string.
_NUMPY_ARRAY = re.compile(r"""\[\s*(?:'[^']*'|"[^"]*")\s+['"]""")
# A list whose quotes are curly, or whose commas or brackets are wrong.
_BROKEN_LIST = re.compile(r"""\[\s*["'“‘„].+["'”’“]\s*\]+""", re.DOTALL)
_CHOICE_SEPARATOR = re.compile(r"[,;|\n]")
# A typed \n, \r or \t. One that begins a word, as in LaTeX's \newpage, is probably meant as it is.
_ESCAPE = re.compile(r"\\[nrt](?![a-z])")
# The options whose strings are looked for in a reply.
_MATCHED_TEXTS = ("stop", "banned_strings", "dry_sequence_breakers")

_log = logging.getLogger(__name__)


def folded(name: str) -> str:
    """Return a form of a name that is the same for `Max Tokens`, `max-tokens` and `maxTokens`."""
    return re.sub(r"[\s_-]", "", name).lower()


def read_option(
    name: str, value: Any, *, is_json: bool = False, decimal_comma: bool = False
) -> Any:
    """Return an option's checked value from text or from JSON, or None where it is left blank.

    `is_json` says that the writer could have used a list, so a string such as [1] is text.
    `decimal_comma` says that the writer's decimal mark is a comma, so that 1,100 is 1.1.
    Raises RequestError for a value that is wrong or could mean two things.
    """
    value_type = VALUE_TYPES[name]
    if is_missing(value):
        return None
    if value_type.parse in (int, float, None) and isinstance(value, str | int | float):
        return _read_scalar(name, value, decimal_comma)
    if isinstance(value, str):
        return _read_json_string(name, value) if is_json else _read_text(name, value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # pandas turns a column of token ids with gaps into floats
    return _checked(name, value)


def read_switch(name: str, text: str) -> bool:
    """Return what a word such as `on` or `FALSE` means. `name` is for the error."""
    word = text.strip().lower()
    if word not in _TRUE + _FALSE:
        raise RequestError(f"{name} is {short_repr(text)}, and should be true or false.")
    return word in _TRUE


def warn_if_mistyped(name: str, value: Any) -> None:
    """Warn of an option's text that is valid, but probably not what its writer meant."""
    items = value if isinstance(value, list | tuple) else [value]
    texts = [item for item in items if isinstance(item, str)]
    if name == "choices" and len(texts) == 1 and _CHOICE_SEPARATOR.search(texts[0]):
        _warn_once(f"choices has only the one choice {short_repr(texts[0])}. Give each by itself.")
    if name in _MATCHED_TEXTS and any(map(_ESCAPE.search, texts)):
        _warn_once(
            f"{name} holds a backslash and a letter, which is not read as a line break or a tab. "
            r"""For a line break write $'\n' in bash, "\n" in TOML, or ["\n"] in a cell or /set."""
        )


@functools.cache
def _warn_once(message: str) -> None:
    """Log a warning, which a batch would otherwise repeat for every row."""
    _log.warning("%s", message)


def is_missing(value: Any) -> bool:
    """Return whether a JSON value is null, or the NaN that pandas puts in its place."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_missing_text(text: str) -> bool:
    """Return whether a cell is empty, or holds what R or pandas write for a missing value."""
    return not text or text.strip() in _MISSING_TEXT


def read_container(name: str, text: str) -> list[Any] | dict[Any, Any] | None:
    """Return the list or table that the text spells in JSON or Python, or None if it is neither."""
    text = text.strip()
    if not text.startswith(("[", "{", "('", '("')):
        return None
    if _NUMPY_ARRAY.match(text):
        raise RequestError(
            f"{name} is {short_repr(text)}, which has no commas between its items. "
            'Write a list like ["a", "b"].'
        )
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text)
            if isinstance(value, dict):
                return value
            if isinstance(value, list | tuple):
                return list(value)
    return None


def _read_scalar(name: str, value: str | float, decimal_comma: bool) -> Any:
    """Read a switch or a number."""
    # NFKC turns full-width digits and the various spaces into the usual ones.
    text = unicodedata.normalize("NFKC", str(value)).strip().lower()
    if text in _MISSING:
        return None
    parse = VALUE_TYPES[name].parse
    if parse is None:
        return read_switch(name, str(value))
    if parse is int:
        return _checked(name, _whole_number(name, text, value))
    if _THOUSANDS.fullmatch(text) and "," in text and not decimal_comma:
        raise _ambiguous_mark(name, value)
    number = _decimal(name, text.removesuffix("%"), value)
    return _checked(name, float(number / 100 if text.endswith("%") else number))


def _whole_number(name: str, text: str, as_written: str | float) -> int:
    if isinstance(as_written, str) and _THOUSANDS.fullmatch(text):
        # 1,024 can only be a thousand and more, but 1,000 may also be one.
        if re.fullmatch(r"[+-]?\d+[.,]000", text):
            raise _ambiguous_mark(name, as_written)
        text = re.sub(r"[.,' ]", "", text)
    number = _decimal(name, text, as_written)
    if number != number.to_integral_value():
        raise _invalid(name, as_written)
    was_a_float = not text.lstrip("+-").isdecimal()
    exact_below = _ROUNDED_BY_EXCEL if "e" in text else _EXACT_IN_A_FLOAT
    if was_a_float and abs(number) >= exact_below:
        raise RequestError(
            f"{name} is {short_repr(as_written)}, which has lost its last digits. "
            "Save that column as text or as whole numbers."
        )
    return int(number)


def _decimal(name: str, text: str, as_written: str | float) -> Decimal:
    try:
        number = Decimal(text.replace(",", "."))
    except InvalidOperation:
        raise _invalid(name, as_written) from None
    if not number.is_finite() or number.adjusted() > _MAX_EXPONENT:
        raise _invalid(name, as_written)
    return number


def _ambiguous_mark(name: str, as_written: Any) -> RequestError:
    return RequestError(
        f"{name} is {short_repr(as_written)}, where the mark may set off thousands or decimals. "
        "Write it without a thousands separator, and with a point before any decimals."
    )


def _read_json_string(name: str, text: str) -> Any:
    """Take a string as it is where the option allows that, and otherwise as a table's cell."""
    # A table that was converted to JSON still has its lists inside strings.
    is_list_of_strings = text.startswith(("['", '["'))
    if text and not is_list_of_strings:
        with suppress(ValueError, OverflowError):
            return VALUE_TYPES[name].accept(text)
    return _read_text(name, text)


def _read_text(name: str, text: str) -> Any:
    """Read an option that takes text, a list or a table."""
    value_type = VALUE_TYPES[name]
    if is_missing_text(text):
        return None
    container = None if value_type.accept is TEXT.accept else read_container(name, text)
    if container is not None:
        # `[["a"]]` is no list of strings, so as a stop it is just text.
        with suppress(ValueError, OverflowError):
            return value_type.accept(container)
    if container is None and value_type.repeats and _BROKEN_LIST.fullmatch(text.strip()):
        raise RequestError(
            f"{name} is {short_repr(text)}, which looks like a list but cannot be read as one. "
            'Write it like ["a", "b"], with straight quotes and commas.'
        )
    if name == "choices" and _CHOICE_SEPARATOR.search(text):
        raise RequestError(
            f"choices is {short_repr(text)}, which may be one choice or several. "
            'Write a list like ["yes", "no"].'
        )
    warn_if_mistyped(name, text)
    if value_type.repeats and value_type.parse is not None:
        try:
            return value_type.accept([value_type.parse(text)])
        except (ValueError, OverflowError):
            raise _invalid(name, text) from None
    return _checked(name, text)


def _checked(name: str, value: Any) -> Any:
    with errors_as(RequestError):
        return VALUE_TYPES[name].check(name, value)


def _invalid(name: str, as_written: Any) -> RequestError:
    expected = VALUE_TYPES[name].expected
    return RequestError(f"{name} is {short_repr(as_written)}, and should be {expected}.")
