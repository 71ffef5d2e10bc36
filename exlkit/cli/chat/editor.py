"""Lets the user change some text in their own editor."""

import os
import shlex
import signal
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
        status = _run_editor(editor, path)
        if status != 0:
            raise ExlkitError(
                f"{editor} ended with status {status}, so nothing was changed. "
                "Set EDITOR to choose another editor."
            )
        return read_text(path).removesuffix("\n")


def _run_editor(editor: str, path: Path) -> int:
    """Return the editor's exit status. Ctrl-C is the editor's to handle, so it ends no wait."""
    # As in git, the variable is a shell command, so it may have arguments and quotes.
    if sys.platform == "win32":
        command = f'{editor} "{path}"'
    else:
        command = f"trap : INT; {editor} {shlex.quote(str(path))}"
    # When the chat reads a pipe, the editor must not eat the lines that follow.
    stdin = None if sys.stdin.isatty() else subprocess.DEVNULL
    # The editor would inherit SIG_IGN, but does not inherit a handler.
    previous_handler = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        return subprocess.call(command, shell=True, stdin=stdin)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
