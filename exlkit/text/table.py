"""Every token of a model, merged from all of its tokenizer's files."""

import dataclasses
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from exlkit.text.bpe_files import read_bpe_files
from exlkit.text.sentencepiece_model import SentencePieceVocabulary
from exlkit.text.tokenizer_json import JsonVocabulary
from exlkit.text.vocabularies import AddedToken, Encoder, Vocabulary
from exlkit.util.errors import CheckpointError
from exlkit.util.files import MAX_FILE_BYTES, JsonObject

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


class TokenTable:
    """Maps between each token's id, its spelling in the vocabulary, and the bytes it stands for.

    Attributes:
        named: The spelling of `bos_token` and its like, by the name that chat templates use.
        added: The tokens that are matched whole before a text is split, by spelling.
        special_ids: The added tokens that are markup, and so are not shown as text.
        bos_id: The BOS token, whether or not a text gets one.
        prefix_id: The token to put before a text, or None if this model takes none.
        has_vocabulary: False if there is no vocabulary file, which `needs_vocabulary` can allow
            for a model that is only described. The table then holds only the added tokens.
    """

    def __init__(self, folder: Path, *, needs_vocabulary: bool = True) -> None:
        self.config = JsonObject.read_if_present(folder / "tokenizer_config.json")
        self.token_map = JsonObject.read_if_present(folder / "special_tokens_map.json")
        vocabulary = _read_vocabulary(folder, self.config)
        if vocabulary is None and needs_vocabulary:
            raise CheckpointError(
                f"{folder} has neither tokenizer.json nor tokenizer.model, nor vocab.json with "
                "merges.txt. Copy the tokenizer files from the model that this one was made from."
            )
        self.has_vocabulary = vocabulary is not None
        self.vocabulary = vocabulary or _empty_vocabulary(self.config)
        self.named = self.named_in(self.token_map) | self.named_in(self.config)
        self.added = self._merge_added(JsonObject.read_if_present(folder / "added_tokens.json"))
        self.special_ids = frozenset(token.id for token in self.added.values() if token.special)
        self._added_by_id = {token.id: token for token in self.added.values()}
        self._pieces_by_id = {token_id: piece for piece, token_id in self.vocabulary.ids.items()}

        bos = self.named.get("bos_token", self.vocabulary.bos)
        self.bos_id = None if bos is None else self.id_of(bos)
        self.prefix_id = self._find_prefix()

    @staticmethod
    def named_in(file: JsonObject) -> dict[str, str]:
        """Return the spellings that one file gives to `bos_token` and its like."""
        entries = {f"{role}_token": file.get(f"{role}_token") for role in _ROLES}
        extra = file.get("extra_special_tokens")
        if isinstance(extra, dict):
            entries |= extra
        spellings = {name: _spelling(entry) for name, entry in entries.items()}
        return {name: spelling for name, spelling in spellings.items() if spelling is not None}

    def id_of(self, spelling: str) -> int | None:
        """Return the id of the token that is spelt so, or None if there is none."""
        added = self.added.get(spelling)
        return added.id if added else self.vocabulary.ids.get(spelling)

    def spelling(self, token_id: int) -> str | None:
        """Return how the vocabulary spells a token, or None for an id that no file defines."""
        added = self._added_by_id.get(token_id)
        return added.content if added else self._pieces_by_id.get(token_id)

    def ids(self) -> Collection[int]:
        """Return every id that is defined. There may be gaps between them."""
        return self._pieces_by_id.keys() | self._added_by_id.keys()

    def token_bytes(self, token_id: int) -> bytes:
        """Return the bytes that a token stands for, which are none for an undefined id."""
        added = self._added_by_id.get(token_id)
        # An added token is literal text, except that some spell their spaces as SentencePiece does.
        if added and (added.special or "▁" not in added.content):
            return added.content.encode(errors="replace")
        return self.vocabulary.piece_bytes(self.spelling(token_id) or "")

    @cached_property
    def all_bytes(self) -> dict[int, bytes]:
        """The bytes of every token that is not special, in the order of their ids."""
        return {
            token_id: self.token_bytes(token_id)
            for token_id in sorted(self.ids())
            if token_id not in self.special_ids
        }

    @cached_property
    def encode(self) -> Encoder:
        """A function from text to ids that reads every added token, and adds no BOS."""
        return self.vocabulary.encoder(list(self.added.values()))

    def _find_prefix(self) -> int | None:
        leading = self.vocabulary.bos
        if not self.config.get_bool("add_bos_token", leading is not None):
            return None
        return self.bos_id if leading is None else self.id_of(leading)

    def _merge_added(self, added_file: JsonObject) -> dict[str, AddedToken]:
        """Return all files' added tokens. Where an id or a spelling repeats, the later one wins."""
        tokens = [
            AddedToken.read(token_id, JsonObject(added_file.source, {"content": content}))
            for content, token_id in added_file.values.items()
        ]
        tokens += self.vocabulary.added
        listed = self.config.get_object("added_tokens_decoder")
        for key in listed.values:
            token_id = int(key) if key.isdecimal() else key
            tokens.append(AddedToken.read(token_id, listed.get_object(key)))
        by_id = {token.id: token for token in tokens}
        merged = {token.content: token for token in by_id.values() if token.content}

        # A token that has a role is special, whatever its own entry says.
        for spelling in [*self.named.values(), *_extra_special(self.config, self.token_map)]:
            if spelling in merged:
                token = merged[spelling]
                merged[spelling] = dataclasses.replace(token, special=True, normalized=False)
            elif spelling in self.vocabulary.ids:
                piece_id = self.vocabulary.ids[spelling]
                merged[spelling] = AddedToken(id=piece_id, content=spelling, special=True)
        return merged


def _read_vocabulary(folder: Path, config: JsonObject) -> Vocabulary | None:
    if (folder / "tokenizer.json").exists():
        return JsonVocabulary(JsonObject.read(folder / "tokenizer.json", MAX_FILE_BYTES))
    if (folder / "tokenizer.model").exists():
        return SentencePieceVocabulary(folder / "tokenizer.model", config)
    if (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        return read_bpe_files(folder, config)
    return None


def _empty_vocabulary(config: JsonObject) -> Vocabulary:
    model = {"type": "BPE", "vocab": {}, "merges": []}
    return JsonVocabulary(JsonObject(config.source, {"model": model}))


def _spelling(entry: object) -> str | None:
    """Return a token's spelling. Files give it as a string, or as an object with `content`."""
    content = entry.get("content") if isinstance(entry, dict) else entry
    return content if isinstance(content, str) and content else None


def _extra_special(*files: JsonObject) -> list[str]:
    """Return the spellings of the special tokens that these files list without a role."""
    spellings: list[str | None] = []
    for file in files:
        for key in ("additional_special_tokens", "extra_special_tokens"):
            entries = file.get(key)
            if isinstance(entries, list):
                spellings += map(_spelling, entries)
    return [spelling for spelling in spellings if spelling is not None]
