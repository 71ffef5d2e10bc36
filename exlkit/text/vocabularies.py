"""The two kinds of tokenizer file, behind one interface."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from exlkit.util.errors import ExlkitError, short_repr
from exlkit.util.files import MAX_FILE_BYTES, JsonObject, read_bytes, refuse_placeholder

Encoder = Callable[[str], list[int]]

_SPACE_MARK = "▁"
# Protobuf for normalizer_spec.add_dummy_prefix = false. Appended to a model, it overrides that.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"
_BYTE_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True, slots=True, kw_only=True)
class AddedToken:
    """Text that is always one token. The last four fields mean what they do in `tokenizers`."""

    id: int
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False

    @classmethod
    def read(cls, token_id: object, entry: JsonObject) -> "AddedToken":
        special = entry.get_bool("special", False)
        return cls(
            id=JsonObject(entry.source, {"token id": token_id}).get_int("token id", least=0),
            content=entry.get_str("content"),
            special=special,
            lstrip=entry.get_bool("lstrip", False),
            rstrip=entry.get_bool("rstrip", False),
            single_word=entry.get_bool("single_word", False),
            # Early Llama files normalise <s> and </s>, which then match only after a space.
            normalized=entry.get_bool("normalized", False) and not special,
        )


class Vocabulary(Protocol):
    source: str
    ids: dict[str, int]
    added: list[AddedToken]
    bos: str | None  # the token that this file would put before a text
    adds_space: bool  # whether encoding puts a space before a text

    def piece_bytes(self, piece: str) -> bytes: ...

    def encoder(self, added: Sequence[AddedToken]) -> Encoder:
        """Encodes with exactly these added tokens, and puts nothing before or after."""


def read_vocabulary(folder: Path, config: JsonObject) -> Vocabulary:
    if (folder / "tokenizer.json").exists():
        return JsonVocabulary(JsonObject.read(folder / "tokenizer.json", MAX_FILE_BYTES))
    if (folder / "tokenizer.model").exists():
        return SentencePieceVocabulary(folder / "tokenizer.model", config)
    raise ExlkitError(
        f"{folder} has neither tokenizer.json nor tokenizer.model. "
        "Copy the tokenizer files from the model that this one was made from."
    )


class JsonVocabulary:
    """tokenizer.json, encoded by the `tokenizers` package."""

    def __init__(self, file: JsonObject) -> None:
        self._file = file
        self.source = file.source
        self.ids = _read_pieces(file.get_object("model"))
        entries = [JsonObject(file.source, {"token": one}) for one in file.get_list("added_tokens")]
        tokens = [entry.get_object("token") for entry in entries]
        self.added = [AddedToken.read(token.get("id"), token) for token in tokens]
        self.bos = _leading_token(file)

        decoders = list(_stages(file, "decoder"))
        kinds = {stage.get_str("type") for stage in decoders or _stages(file, "pre_tokenizer")}
        unknown = kinds - {"ByteLevel", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}
        if decoders and unknown:
            raise ExlkitError(
                f"{file.source} uses a {unknown.pop()} decoder. "
                "exlkit streams from byte-level and SentencePiece-style tokenizers only."
            )
        self.piece_bytes = _byte_level_bytes if "ByteLevel" in kinds else _marked_bytes
        self.adds_space = any(
            stage.get("type") == "Strip"
            or (stage.get("type") == "Metaspace" and stage.get("prepend_scheme") != "never")
            for stage in decoders
        )

    def encoder(self, added: Sequence[AddedToken]) -> Encoder:
        import tokenizers

        # Some files were saved with the padding and truncation of a training run still on.
        bare: dict[str, Any] = dict.fromkeys(["padding", "truncation", "post_processor"])
        bare["added_tokens"] = []
        with _package_errors(f"{self.source} is damaged. Download it again"):
            inner = tokenizers.Tokenizer.from_str(json.dumps({**self._file.values, **bare}))
        flags = ("lstrip", "rstrip", "single_word", "normalized")
        with _package_errors(f"{self.source} cannot take the added tokens"):
            settings = [{flag: getattr(one, flag) for flag in flags} for one in added]
            pairs = zip(added, settings, strict=True)
            inner.add_tokens([tokenizers.AddedToken(one.content, **own) for one, own in pairs])
            # The package numbers new tokens itself, without the gaps that model files may have.
            declared = {inner.token_to_id(one.content): one.id for one in added}

        def encode(text: str) -> list[int]:
            with _package_errors(f"{self.source} cannot encode {short_repr(text)}"):
                (encoding,) = inner.encode_batch_fast([text], add_special_tokens=False)
            return [declared.get(token, token) for token in encoding.ids]

        return encode


class SentencePieceVocabulary:
    """tokenizer.model, encoded by the `sentencepiece` package between added tokens."""

    def __init__(self, path: Path, config: JsonObject) -> None:
        from sentencepiece import SentencePieceProcessor

        self.source = str(path)
        data = read_bytes(path)
        refuse_placeholder(path, data[:100])
        self._opening, self._continuing = SentencePieceProcessor(), SentencePieceProcessor()
        try:
            self._opening.LoadFromSerializedProto(data)
            self._continuing.LoadFromSerializedProto(data + _NO_DUMMY_PREFIX)
            pieces = self._opening.IdToPiece(list(range(self._opening.GetPieceSize())))
        except (RuntimeError, ValueError):
            raise ExlkitError(
                f"{path} is not a SentencePiece model. Download it again, or add tokenizer.json."
            ) from None
        if not config.get_bool("add_prefix_space", True):
            self._opening = self._continuing
        self._space_after_added = config.get_bool("legacy", False)

        self.ids = {piece: token for token, piece in enumerate(pieces)}
        self.added = [
            AddedToken(id=token, content=piece, special=True)
            for token, piece in enumerate(pieces)
            if self._opening.IsControl(token) or self._opening.IsUnknown(token)
        ]
        self.bos = pieces[self._opening.bos_id()] if self._opening.bos_id() >= 0 else None
        self.adds_space = self._opening.Normalize("a").startswith(_SPACE_MARK)
        self.piece_bytes = _marked_bytes

    def encoder(self, added: Sequence[AddedToken]) -> Encoder:
        by_content = {one.content: one for one in added}
        pattern = any_of(list(by_content))

        def encode(text: str) -> list[int]:
            ids: list[int] = []
            parts = pattern.split(text)  # plain text and added tokens, in turn
            for index in range(0, len(parts), 2):
                plain = parts[index]
                if index > 0:
                    before = by_content[parts[index - 1]]
                    ids.append(before.id)
                    plain = plain.lstrip() if before.rstrip else plain
                if index + 1 < len(parts) and by_content[parts[index + 1]].lstrip:
                    plain = plain.rstrip()
                opens = index == 0 or self._space_after_added
                ids += (self._opening if opens else self._continuing).EncodeAsIds(plain)
            return ids

        return encode


@contextmanager
def _package_errors(subject: str) -> Iterator[None]:
    """`tokenizers` raises plain Exception, and a panic in its Rust is not even that."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise ExlkitError(f"{subject}: {error}") from None


def any_of(literals: Sequence[str]) -> re.Pattern[str]:
    """Matches and captures any of the literals, the longest first."""
    longest_first = sorted(literals, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _read_pieces(model: JsonObject) -> dict[str, int]:
    vocab: Any = model.get("vocab")
    if isinstance(vocab, list) and all(isinstance(one, list) and one for one in vocab):
        vocab = {str(one[0]): token for token, one in enumerate(vocab)}  # Unigram: [piece, score]
    if not isinstance(vocab, dict) or not all(type(n) is int and n >= 0 for n in vocab.values()):
        raise model.invalid("vocab", "a table of tokens and their ids")
    return vocab


def _stages(parent: JsonObject, key: str) -> Iterator[JsonObject]:
    """The steps of one part of the pipeline, with sequences flattened."""
    stage = parent.get_object(key)
    if stage.get("type") == "Sequence":
        for name in ("decoders", "pretokenizers", "processors"):
            for child in stage.get_list(name):
                yield from _stages(JsonObject(parent.source, {key: child}), key)
    elif stage.values:
        yield stage


def _leading_token(file: JsonObject) -> str | None:
    for stage in _stages(file, "post_processor"):
        for first in stage.get_list("single")[:1]:
            token = (
                JsonObject(file.source, {"single": first})
                .get_object("single")
                .get_object("SpecialToken")
            )
            if token.has("id"):
                return token.get_str("id")
    return None


def _marked_bytes(piece: str) -> bytes:
    if byte := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return piece.replace(_SPACE_MARK, " ").encode(errors="replace")


# Byte-level BPE spells the bytes that Latin-1 cannot print with the characters from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_CHARACTER = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


def _byte_level_bytes(piece: str) -> bytes:
    try:
        return piece.translate(_BYTE_OF_CHARACTER).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode(errors="replace")
