"""A chat's messages: what is sent to the model, and what is saved."""

import json
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from exlkit.chat.messages import normalize_messages
from exlkit.util.errors import ExlkitError, error_context
from exlkit.util.files import MAX_FILE_BYTES, JsonObject

FORMAT_VERSION = 1

Messages = list[dict[str, Any]]


class Conversation:
    """Turns that no longer fit are kept from the model, but are still saved."""

    def __init__(self, system: str | None) -> None:
        self.system = system
        self.turns: Messages = []
        self._dropped = 0
        self._file: Path | None = None

    def clear(self) -> None:
        self.turns, self._dropped, self._file = [], 0, None

    def fitted(self, turns: Messages, fits: Callable[[Messages], bool]) -> tuple[Messages, int]:
        """What to send for these turns, and the index of its first. The last always stays."""
        starts = [
            i for i, turn in enumerate(turns) if turn["role"] == "user" and i >= self._dropped
        ]
        for start in starts[:-1]:
            if fits(self._with_system(turns[start:])):
                return self._with_system(turns[start:]), start
        return self._with_system(turns[starts[-1] :]), starts[-1]

    def commit(self, turns: Messages, first_sent: int) -> None:
        self.turns, self._dropped = turns, first_sent

    def newly_dropped(self, first_sent: int) -> int:
        return first_sent - self._dropped

    def save(self, path: Path) -> None:
        """Replaces only the file that this chat came from, or was last saved to."""
        if path.exists() and path.resolve() != self._file:
            raise ExlkitError(f"{path} already exists. Choose another name.")
        saved = {"version": FORMAT_VERSION, "messages": self._with_system(self.turns)}
        target = path.resolve()
        staging = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
        try:
            staging.write_text(json.dumps(saved, indent=1, ensure_ascii=False), encoding="utf-8")
            staging.replace(target)
        except OSError as error:
            staging.unlink(missing_ok=True)
            raise ExlkitError(f"Cannot write {path}: {error.strerror}.") from None
        self._file = target

    def load(self, path: Path) -> None:
        file = JsonObject.read(path, MAX_FILE_BYTES)
        if file.get_int("version", FORMAT_VERSION) > FORMAT_VERSION:
            raise ExlkitError(f"{path} was saved by a later exlkit. Upgrade to open it.")
        if not file.has("messages"):
            raise file.invalid("messages", "a list of messages")
        with error_context(path):
            messages = normalize_messages(file.get_list("messages"))
        has_system = bool(messages) and messages[0]["role"] == "system"
        self.system = messages[0]["content"] if has_system else None
        self.turns, self._dropped, self._file = messages[has_system:], 0, path.resolve()

    def _with_system(self, turns: Messages) -> Messages:
        return (
            turns if self.system is None else [{"role": "system", "content": self.system}, *turns]
        )
