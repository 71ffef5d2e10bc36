"""Lets the user change some text in their own editor."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from exlkit.util.errors import ExlkitError
from exlkit.util.files import read_text


def edit_text(text: str) -> str:
    """Open the text in $VISUAL or $EDITOR, wait for that to close, and return what was saved."""
    default = "notepad" if sys.platform == "win32" else "vi"
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or default
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "message.md"
        path.write_text(f"{text}\n" if text else "", encoding="utf-8")
        # As in git, the variable is a shell command, so it may have arguments and quotes.
        quoted_path = f'"{path}"' if sys.platform == "win32" else shlex.quote(str(path))
        # When the chat reads a pipe, the editor must not eat the lines that follow.
        stdin = None if sys.stdin.isatty() else subprocess.DEVNULL
        status = subprocess.call(f"{editor} {quoted_path}", shell=True, stdin=stdin)
        if status != 0:
            raise ExlkitError(
                f"{editor} ended with status {status}, so nothing was changed. "
                "Set EDITOR to choose another editor."
            )
        return read_text(path).removesuffix("\n")
