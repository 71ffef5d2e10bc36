"""A vocabulary in the format of tokenizer.json, which the `tokenizers` package encodes with."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from exlkit.text.vocabularies import AddedToken, Encoder, byte_level_bytes, sentencepiece_bytes
from exlkit.util.errors import CheckpointError, short_repr
from exlkit.util.files import JsonObject

# With these decoders each token has bytes of its own, whatever tokens surround it.
_STREAMABLE_DECODERS = {"ByteLevel", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}


class JsonVocabulary:
    """Reads the tokens itself, and leaves only encoding to the `tokenizers` package."""

    def __init__(self, file: JsonObject) -> None:
        self._file = file
        self.source = file.source
        self.ids = _read_pieces(file.get_object("model"))
        entries = [_as_object(file, "token", entry) for entry in file.get_list("added_tokens")]
        self.added = [AddedToken.read(entry.get("id"), entry) for entry in entries]
        self.bos = _leading_token(file)

        decoders = list(_stages(file, "decoder"))
        stage_types = {stage.get_str("type") for stage in decoders}
        unknown_types = stage_types - _STREAMABLE_DECODERS
        if unknown_types:
            raise CheckpointError(
                f"{file.source} uses a {min(unknown_types)} decoder. "
                "exlkit streams from byte-level and SentencePiece-style tokenizers only."
            )
        if not decoders:  # The way that text is split also shows how it is spelt.
            stage_types = {stage.get_str("type") for stage in _stages(file, "pre_tokenizer")}
        self.piece_bytes = byte_level_bytes if "ByteLevel" in stage_types else sentencepiece_bytes
        self.adds_space = any(map(_strips_leading_space, decoders))

    def encoder(self, added: Sequence[AddedToken]) -> Encoder:
        import tokenizers

        # Some files were saved with the padding and truncation of a training run still on.
        cleared: dict[str, Any] = dict.fromkeys(["padding", "truncation", "post_processor"])
        cleared["added_tokens"] = []
        with _package_errors(f"{self.source} is damaged. Download it again"):
            tokenizer = tokenizers.Tokenizer.from_str(json.dumps({**self._file.values, **cleared}))
        with _package_errors(f"{self.source} cannot take the added tokens"):
            converted = [
                tokenizers.AddedToken(
                    token.content,
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    single_word=token.single_word,
                    normalized=token.normalized,
                )
                for token in added
            ]
            tokenizer.add_tokens(converted)
            # The package numbers new tokens itself, without the gaps that model files may have.
            declared_ids = {tokenizer.token_to_id(token.content): token.id for token in added}

        def encode(text: str) -> list[int]:
            # Unlike `encode`, the batch calls release the GIL.
            with _package_errors(f"{self.source} cannot encode {short_repr(text)}"):
                (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=False)
            return [declared_ids.get(token_id, token_id) for token_id in encoding.ids]

        return encode


@contextmanager
def _package_errors(subject: str) -> Iterator[None]:
    """Convert what `tokenizers` raises: a plain Exception, or for a Rust panic a BaseException."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise CheckpointError(f"{subject}: {error}") from None


def _as_object(file: JsonObject, name: str, value: object) -> JsonObject:
    """Check that an item of a list is an object. The error calls it by `name`."""
    return JsonObject(file.source, {name: value}).get_object(name)


def _read_pieces(model: JsonObject) -> dict[str, int]:
    vocab: Any = model.get("vocab")
    # A Unigram model lists [piece, score] in the order of the ids.
    if isinstance(vocab, list) and all(isinstance(pair, list) and pair for pair in vocab):
        vocab = {str(pair[0]): token_id for token_id, pair in enumerate(vocab)}
    is_table = isinstance(vocab, dict)
    if not is_table or not all(type(value) is int and value >= 0 for value in vocab.values()):
        raise model.invalid("vocab", "a table of tokens and their ids")
    pieces: dict[str, int] = vocab
    return pieces


def _stages(parent: JsonObject, key: str) -> Iterator[JsonObject]:
    """Yield the steps of one part of the pipeline, with nested sequences flattened."""
    stage = parent.get_object(key)
    if stage.get("type") == "Sequence":
        for name in ("decoders", "pretokenizers", "processors"):
            for child in stage.get_list(name):
                yield from _stages(JsonObject(parent.source, {key: child}), key)
    elif stage.values:
        yield stage


def _strips_leading_space(decoder: JsonObject) -> bool:
    if decoder.get("type") == "Metaspace":
        return bool(decoder.get("prepend_scheme") != "never")
    return bool(decoder.get("type") == "Strip")


def _leading_token(file: JsonObject) -> str | None:
    """Return the token that the post-processor's template puts before a single text, if any."""
    for stage in _stages(file, "post_processor"):
        template = stage.get_list("single")
        if not template:
            continue
        token = _as_object(file, "single", template[0]).get_object("SpecialToken")
        if token.has("id"):
            return token.get_str("id")
    return None
