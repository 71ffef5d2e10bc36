"""A model's tokenizer, with what all of its files say merged."""

import dataclasses
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from exlkit.text.vocabularies import AddedToken, Encoder, read_vocabulary
from exlkit.util.files import JsonObject

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


class TokenTable:
    """Every token's id, spelling and bytes."""

    def __init__(self, folder: Path) -> None:
        self.config = JsonObject.read_if_present(folder / "tokenizer_config.json")
        self.token_map = JsonObject.read_if_present(folder / "special_tokens_map.json")
        self.vocabulary = read_vocabulary(folder, self.config)
        self.named = self.named_in(self.token_map) | self.named_in(self.config)
        self.added = self._merge_added(JsonObject.read_if_present(folder / "added_tokens.json"))
        self.special_ids = frozenset(one.id for one in self.added.values() if one.special)
        self._added_by_id = {one.id: one for one in self.added.values()}
        self._pieces = {token: piece for piece, token in self.vocabulary.ids.items()}

        bos = self.named.get("bos_token", self.vocabulary.bos)
        self.bos_id = None if bos is None else self.id_of(bos)
        self.prefix_id = None
        if self.config.get_bool("add_bos_token", self.vocabulary.bos is not None):
            leading = self.vocabulary.bos
            self.prefix_id = self.bos_id if leading is None else self.id_of(leading)

    @staticmethod
    def named_in(file: JsonObject) -> dict[str, str]:
        """`bos_token` and its like, which templates see as variables."""
        entries = {f"{role}_token": file.get(f"{role}_token") for role in _ROLES}
        if isinstance(extra := file.get("extra_special_tokens"), dict):
            entries |= extra
        return {name: text for name, entry in entries.items() if (text := _spelling(entry))}

    def id_of(self, spelling: str) -> int | None:
        added = self.added.get(spelling)
        return added.id if added else self.vocabulary.ids.get(spelling)

    def spelling(self, token: int) -> str | None:
        added = self._added_by_id.get(token)
        return added.content if added else self._pieces.get(token)

    def ids(self) -> Collection[int]:
        return self._pieces.keys() | self._added_by_id.keys()

    def token_bytes(self, token: int) -> bytes:
        """Empty for an id that no file defines."""
        added = self._added_by_id.get(token)
        if added and (added.special or "▁" not in added.content):
            return added.content.encode(errors="replace")
        return self.vocabulary.piece_bytes(self.spelling(token) or "")

    @cached_property
    def all_bytes(self) -> dict[int, bytes]:
        """Of every token but the special ones."""
        return {n: self.token_bytes(n) for n in sorted(self.ids()) if n not in self.special_ids}

    @cached_property
    def encode(self) -> Encoder:
        """Reads added tokens wherever they are spelt, and adds no BOS."""
        return self.vocabulary.encoder(list(self.added.values()))

    def _merge_added(self, added_file: JsonObject) -> dict[str, AddedToken]:
        """By spelling. Where files give one id or one spelling twice, the later file stands."""
        tokens = [
            AddedToken.read(token, JsonObject(added_file.source, {"content": content}))
            for content, token in added_file.values.items()
        ]
        tokens += self.vocabulary.added
        listed = self.config.get_object("added_tokens_decoder")
        for key in listed.values:
            tokens.append(
                AddedToken.read(int(key) if key.isdecimal() else key, listed.get_object(key))
            )
        merged = {
            one.content: one for one in {one.id: one for one in tokens}.values() if one.content
        }

        for spelling in [*self.named.values(), *_extra_special(self.config, self.token_map)]:
            if spelling in merged:
                merged[spelling] = dataclasses.replace(
                    merged[spelling], special=True, normalized=False
                )
            elif spelling in self.vocabulary.ids:
                token = self.vocabulary.ids[spelling]
                merged[spelling] = AddedToken(id=token, content=spelling, special=True)
        return merged


def _spelling(entry: object) -> str | None:
    """Files give a token as a string, or as an object with a content field."""
    content = entry.get("content") if isinstance(entry, dict) else entry
    return content if isinstance(content, str) and content else None


def _extra_special(*files: JsonObject) -> list[str]:
    keys = ("additional_special_tokens", "extra_special_tokens")
    lists = [file.get(key) for file in files for key in keys]
    entries = [entry for one in lists if isinstance(one, list) for entry in one]
    return [spelling for entry in entries if (spelling := _spelling(entry))]
