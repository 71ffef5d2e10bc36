"""Reads text from stdin, or says that some is waiting there unread."""

import array
import logging
import os
import select
import stat
import sys

from exlkit.util.errors import ExlkitError
from exlkit.util.files import MAX_CONFIG_BYTES, decode_text, read_within

_log = logging.getLogger(__name__)


def read_all() -> str:
    """Return all the text on stdin. On a terminal, first say how to end it."""
    if sys.stdin is None:
        raise ExlkitError("There is no prompt, and stdin is closed. Give one as an argument.")
    if sys.stdin.isatty():
        end = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
        print(f"Type a prompt, then {end} on a line of its own.", file=sys.stderr)
    return decode_text(read_within(sys.stdin.buffer, MAX_CONFIG_BYTES, "stdin"), "stdin")


def reopen_from_terminal() -> None:
    """Make stdin the keyboard again, after a pipe on it has been read to its end."""
    try:
        terminal = os.open("CONIN$" if sys.platform == "win32" else "/dev/tty", os.O_RDWR)
    except OSError:
        raise ExlkitError(
            "-f - has used up stdin, and there is no terminal to read messages from. "
            "Name the file instead, or use exlkit generate."
        ) from None
    os.dup2(terminal, sys.stdin.fileno())
    os.close(terminal)


def warn_if_unread() -> None:
    """Say that text sent to stdin is not being used.

    This neither reads nor waits, because a script's loop may need that text itself.
    """
    try:
        unread_bytes = _unread_bytes(sys.stdin.fileno())
    except (AttributeError, OSError, ValueError):
        return  # stdin is closed, or is no real file
    remedy = "Add -f - to put its text in the prompt, or < /dev/null to silence this."
    if unread_bytes is None:
        _log.info("stdin is a pipe, which is not read when there is a prompt. %s", remedy)
    elif unread_bytes > 0:
        _log.warning("The text on stdin is not read when there is a prompt. %s", remedy)


def _unread_bytes(descriptor: int) -> int | None:
    """Return how much could be read now, or None for a pipe that may yet be written to."""
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode):
        return status.st_size - os.lseek(descriptor, 0, os.SEEK_CUR)
    if not (stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)):
        return 0
    if sys.platform == "win32":
        return None
    import fcntl
    import termios

    has_data_or_has_ended, _, _ = select.select([descriptor], [], [], 0)
    if not has_data_or_has_ended:
        return None
    count = array.array("i", [0])
    fcntl.ioctl(descriptor, termios.FIONREAD, count)
    return count[0]
