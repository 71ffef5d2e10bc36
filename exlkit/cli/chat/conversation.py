"""A chat's messages, and the JSON file in which they are saved."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exlkit.chat.messages import normalize_messages
from exlkit.util.errors import ExlkitError, error_context
from exlkit.util.files import JsonObject, read_json, replace_file

FORMAT_VERSION = 1
# Images are saved inside a chat, and whatever was saved must open again.
_MAX_FILE_BYTES = 2 << 30

Message = dict[str, Any]


@dataclass(frozen=True, slots=True)
class _SavedState:
    """The file that a chat was last saved to or loaded from, and what it held then."""

    path: Path
    size_and_time: tuple[int, int]
    messages: list[Message]


class Conversation:
    """`turns` is every message but the opening system message. It is replaced, never edited."""

    def __init__(self, system: Any = None) -> None:
        self.system = system
        self.turns: list[Message] = []
        # How many of the oldest turns no longer fit the context. They are still saved.
        self.dropped_count = 0
        self._saved: _SavedState | None = None
        self._other_keys: dict[str, Any] = {}  # what a user or a tool added to the file
        # The system message as it was loaded, since it may have other keys, such as a name.
        self._loaded_system: Message = {}

    @classmethod
    def load(cls, path: Path) -> "Conversation":
        """Open a saved chat, or a file that holds only a list of messages."""
        document = read_json(path, _MAX_FILE_BYTES, remedy="Mend it.")
        file = JsonObject(
            str(path), document if isinstance(document, dict) else {"messages": document}
        )
        if file.get_int("version", FORMAT_VERSION) > FORMAT_VERSION:
            raise ExlkitError(f"{path} was saved by a later exlkit. Upgrade to open it.")
        if not file.has("messages"):
            raise file.invalid("messages", "a list of messages")
        listed = file.get_list("messages")
        with error_context(path):
            messages = normalize_messages(listed)

        conversation = cls()
        if messages and messages[0]["role"] == "system":
            conversation._loaded_system = messages.pop(0)
            conversation.system = conversation._loaded_system["content"]
        conversation.turns = messages
        conversation._other_keys = dict(file.values)
        conversation._remember_file(path)
        return conversation

    @property
    def path(self) -> Path | None:
        """The file that this chat was last saved to or loaded from."""
        return None if self._saved is None else self._saved.path

    @property
    def is_unsaved(self) -> bool:
        if not self.turns:
            return False
        return self._saved is None or self._saved.messages != self.with_system(self.turns)

    def with_system(self, turns: list[Message]) -> list[Message]:
        if self.system is None:
            return turns
        return [self._loaded_system | {"role": "system", "content": self.system}, *turns]

    def last_index_of(self, *roles: str) -> int | None:
        """Return the index of the newest turn that has one of these roles, or None."""
        for index in reversed(range(len(self.turns))):
            if self.turns[index]["role"] in roles:
                return index
        return None

    def save(self, path: Path) -> None:
        """Write the chat. It overwrites only its own file, and only if that is unchanged."""
        if os.path.exists(path):  # noqa: PTH110 (Path's raises for a name that is too long)
            if self._saved is None or path.resolve() != self._saved.path:
                raise ExlkitError(f"{path} already exists. Choose another name.")
            if _size_and_time(path) != self._saved.size_and_time:
                raise ExlkitError(f"Something else has changed {path}. Choose another name.")
        document = {"version": FORMAT_VERSION, "messages": self.with_system(self.turns)}
        text = json.dumps(self._other_keys | document, indent=1, ensure_ascii=False)
        with replace_file(path) as file:
            # UTF-8 cannot hold half of a surrogate pair, and this writes JSON's escape for it.
            file.write(text.encode(errors="backslashreplace") + b"\n")
        self._remember_file(path)

    def _remember_file(self, path: Path) -> None:
        messages = self.with_system(self.turns)
        self._saved = _SavedState(path.resolve(), _size_and_time(path), messages)


def _size_and_time(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
