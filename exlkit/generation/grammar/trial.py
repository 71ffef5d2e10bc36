"""Sends grammars to the child process that tries them. `trial_process` says why there is one."""

import json
import os
import subprocess
import sys
import weakref
from collections import deque
from contextlib import suppress

from exlkit.generation.grammar import trial_process
from exlkit.util.errors import BackendError, RequestError


class TrialRunner:
    """Keeps one idle process. Callers that overlap get one each, so none waits for another."""

    def __init__(self) -> None:
        self._idle: deque[_Process] = deque(maxlen=1)

    def checked_source(self, request: str) -> str:
        """Return llguidance's source for a grammar that is safe to compile in this process.

        `request` is the JSON of `[option name, value]`. Raises RequestError for any other grammar.
        """
        process = self._take_process()
        answer = process.ask(request)
        if not answer:
            raise RequestError(
                "it is too large, or its references are chained too deeply, to compile in "
                f"{trial_process.MAX_SECONDS} seconds and bounded memory. Simplify it."
            )
        self._idle.append(process)
        outcome = json.loads(answer)
        if "error" in outcome:
            raise RequestError(outcome["error"])
        return str(outcome["source"])

    def _take_process(self) -> "_Process":
        with suppress(IndexError):
            process = self._idle.pop()
            if process.is_alive:
                return process
        return _Process()


class _Process:
    """One child process, which ends when this object is dropped."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", trial_process.__file__]
        problem = f"Grammars are tried in a child process, and {sys.executable} did not start one."
        try:
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # so that Ctrl-C in a chat does not reach it
            )
        except OSError as error:
            raise BackendError(f"{problem} {error.strerror}.") from None
        weakref.finalize(self, _end, self._child)
        if not self._read_line():
            raise BackendError(problem)

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def ask(self, request: str) -> bytes:
        """Send one line and return the line that answers it, or nothing if the process died."""
        assert self._child.stdin is not None
        with suppress(OSError):
            self._child.stdin.write(request.encode() + b"\n")
            self._child.stdin.flush()
        return self._read_line()

    def _read_line(self) -> bytes:
        assert self._child.stdout is not None
        return self._child.stdout.readline()


def _end(child: "subprocess.Popen[bytes]") -> None:
    # Leaving the block closes the pipes unread. After a fork they still serve the parent.
    with suppress(OSError), child:
        child.kill()
