"""Reads the values that a flag, a config or `/set` may take from a file."""

import json
import logging
import os
import re
from pathlib import Path

from exlkit.util.errors import ExlkitError, short_repr
from exlkit.util.files import read_text
from exlkit.util.keywords import ValueType

# One line that ends like a file's name, and holds nothing that JSON or a grammar's rule would.
_FILE_NAME = re.compile(r"(?!.*(?:[{\"]|: |::=)).+\.\w{1,8}")

_log = logging.getLogger(__name__)


def may_name_file(value_type: ValueType) -> bool:
    """Return whether a keyword takes either its text or a file of it, as `schema` does."""
    return value_type.metavar in ("JSON|FILE", "TEXT|FILE")


def text_or_file(value_type: ValueType, text: str, folder: Path = Path()) -> str:
    """Return the contents of the file that the text names, or else the text itself.

    The file is looked for in `folder` first. Raises for a missing file, and for broken JSON.
    """
    path = find_file(text, folder)
    if path is None and _FILE_NAME.fullmatch(text):
        raise ExlkitError(f"There is no file {text}.")
    source = short_repr(text) if path is None else path
    if path is not None:
        text = read_text(path)
        if not text.strip():
            raise ExlkitError(f"{path} is empty.")
    if value_type.metavar == "JSON|FILE":
        try:
            json.loads(text)
        except json.JSONDecodeError as error:
            raise ExlkitError(
                f"{source} is not valid JSON: {error.msg.removesuffix(' at')} at line "
                f"{error.lineno}, column {error.colno}."
            ) from None
        except (ValueError, RecursionError):
            raise ExlkitError(f"{source} is too long or too deeply nested.") from None
    return text


def find_file(name: str, folder: Path = Path()) -> Path | None:
    """Return the file or pipe of this name in `folder` or in the working folder, or None."""
    # Unlike pathlib's, these functions do not raise for text that is too long to be a name.
    name = os.path.expanduser(name)  # noqa: PTH111
    for path in (folder / name, Path(name)):
        if os.path.exists(path) and not os.path.isdir(path):  # noqa: PTH110, PTH112
            return path
    return None


def read_system_file(name: str, folder: Path = Path()) -> str:
    """Return a system message from a file, without the blank space that ends the file."""
    path = find_file(name, folder) or folder / name
    text = read_text(path).rstrip()
    if not text:
        raise ExlkitError(f"{path} is empty.")
    return text


def warn_if_system_names_file(system: str, remedy: str, folder: Path = Path()) -> None:
    """Warn of a system message that is the name of a file. `remedy` says how to read the file."""
    if find_file(system, folder) is not None:
        _log.warning(
            "The system message is the text %s, and not the file of that name. To read the file, "
            "use %s.",
            *(short_repr(system), remedy),
        )
