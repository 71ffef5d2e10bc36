"""Reads the path that follows a command in a chat."""

import os
from pathlib import Path

from exlkit.util.errors import ExlkitError


def path_argument(command: str, argument: str) -> Path:
    """Return the path that was typed, or that a terminal pasted for a file dropped on it."""
    if not argument or "\0" in argument:
        raise ExlkitError(f"{command} needs a file, as in {command} FILE.")
    if len(argument) > 1 and argument[0] == argument[-1] and argument[0] in "\"'":
        argument = argument[1:-1]
    elif os.sep == "/":
        argument = argument.replace("\\ ", " ")
    return Path(os.path.expanduser(argument))  # noqa: PTH111 (Path's raises for an unknown user)
