"""A vocabulary in tokenizer.model, which the `sentencepiece` package encodes with."""

from collections.abc import Sequence
from pathlib import Path

from exlkit.text.vocabularies import SPACE_MARK, AddedToken, Encoder, any_of, sentencepiece_bytes
from exlkit.util.errors import CheckpointError
from exlkit.util.files import JsonObject, read_bytes, refuse_placeholder

# Protobuf for normalizer_spec.add_dummy_prefix = false. Appended to a model, it overrides that.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"


class SentencePieceVocabulary:
    """SentencePiece knows nothing of added tokens, so it is given only the text between them.

    It puts a space before each text that it is given. That is right for the start of a prompt, so
    a second copy of the model, which adds no space, encodes the text after an added token.
    """

    def __init__(self, path: Path, config: JsonObject) -> None:
        from sentencepiece import SentencePieceProcessor

        self.source = str(path)
        data = read_bytes(path)
        refuse_placeholder(path, data[:100])
        with_space = SentencePieceProcessor()
        without_space = SentencePieceProcessor()
        try:
            with_space.LoadFromSerializedProto(data)
            without_space.LoadFromSerializedProto(data + _NO_DUMMY_PREFIX)
            pieces = with_space.IdToPiece(list(range(with_space.GetPieceSize())))
        except (RuntimeError, ValueError):
            raise CheckpointError(
                f"{path} is not a SentencePiece model. Download it again, or add tokenizer.json."
            ) from None
        self._at_start = with_space if config.get_bool("add_prefix_space", True) else without_space
        # In transformers' legacy mode, the text after an added token counts as a new start.
        self._after_added = self._at_start if config.get_bool("legacy", False) else without_space

        self.ids = {piece: token_id for token_id, piece in enumerate(pieces)}
        self.added = [
            AddedToken(id=token_id, content=piece, special=True)
            for token_id, piece in enumerate(pieces)
            if with_space.IsControl(token_id) or with_space.IsUnknown(token_id)
        ]
        self.bos = pieces[with_space.bos_id()] if with_space.bos_id() >= 0 else None
        self.adds_space = self._at_start.Normalize("a").startswith(SPACE_MARK)
        self.piece_bytes = sentencepiece_bytes

    def encoder(self, added: Sequence[AddedToken]) -> Encoder:
        by_content = {token.content: token for token in added}
        pattern = any_of(list(by_content))

        def encode(text: str) -> list[int]:
            token_ids: list[int] = []
            parts = pattern.split(text)  # Plain text is at even indexes, and added tokens at odd.
            for index in range(0, len(parts), 2):
                plain = parts[index]
                if index > 0:
                    preceding = by_content[parts[index - 1]]
                    token_ids.append(preceding.id)
                    if preceding.rstrip:
                        plain = plain.lstrip()
                is_last = index + 1 == len(parts)
                if not is_last and by_content[parts[index + 1]].lstrip:
                    plain = plain.rstrip()
                processor = self._at_start if index == 0 else self._after_added
                token_ids += processor.EncodeAsIds(plain)
            return token_ids

        return encode
