"""Builds a fill-in-the-middle prompt from a model's own tokens."""

from dataclasses import dataclass

from exlkit.text.literal import LiteralEncoder
from exlkit.text.table import TokenTable
from exlkit.text.tokenizer import checked_text
from exlkit.util.errors import RequestError


@dataclass(frozen=True, slots=True)
class _InfillTokens:
    """A prompt is `prefix`, the text before the gap, `suffix`, the text after it, `middle`."""

    prefix: str
    suffix: str
    middle: str
    endings: tuple[str, ...]  # any of these ends the middle, besides the model's EOS


_KNOWN_TOKENS = (
    # Qwen and CodeGemma
    _InfillTokens(
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|file_separator|>"),
    ),
    # StarCoder and Granite
    _InfillTokens(
        "<fim_prefix>", "<fim_suffix>", "<fim_middle>", ("<|endoftext|>", "<fim_pad>", "<file_sep>")
    ),
    # DeepSeek, whose bars are the full-width U+FF5C
    _InfillTokens(
        "<\uff5cfim▁begin\uff5c>",
        "<\uff5cfim▁hole\uff5c>",
        "<\uff5cfim▁end\uff5c>",
        ("<\uff5cend▁of▁sentence\uff5c>", "<|EOT|>"),
    ),
    # CodeLlama, as SentencePiece spells its tokens and as some converted tokenizers do
    _InfillTokens("▁<PRE>", "▁<SUF>", "▁<MID>", ("▁<EOT>",)),
    _InfillTokens("<PRE>", "<SUF>", "<MID>", ("<EOT>",)),
)


class InfillEncoder:
    """Encodes the text on both sides of a gap. Control tokens that the text spells stay text.

    Raises RequestError for a model that has no tokens for this.
    """

    def __init__(self, table: TokenTable) -> None:
        for tokens in _KNOWN_TOKENS:
            markers = (tokens.prefix, tokens.suffix, tokens.middle)
            self._marker_ids = _ids_of(table, markers)
            if len(self._marker_ids) == len(markers):
                break
        else:
            raise RequestError(
                "suffix needs a model that was trained to fill in the middle, and this one has no "
                "tokens for that, such as <|fim_prefix|>. Leave suffix out, or use a code model."
            )
        self.eos_ids = frozenset(self._marker_ids + _ids_of(table, tokens.endings))
        self._table = table
        controls = [
            spelling
            for spelling, token in table.added.items()
            if token.special or token.id in self.eos_ids
        ]
        self._literal = LiteralEncoder(table, controls)

    def encode(self, before: str, after: str) -> list[int]:
        prefix_id, suffix_id, middle_id = self._marker_ids
        bos = [] if self._table.prefix_id is None else [self._table.prefix_id]
        before_ids = self._literal.encode(checked_text(before))
        after_ids = self._encode_mid_text(checked_text(after))
        return [*bos, prefix_id, *before_ids, suffix_id, *after_ids, middle_id]

    def _encode_mid_text(self, text: str) -> list[int]:
        """Encode without the space that SentencePiece puts at the start of a text."""
        if self._table.vocabulary.adds_space:
            lead = self._literal.encode("\n")
            token_ids = self._literal.encode("\n" + text)
            if token_ids[: len(lead)] == lead:
                return token_ids[len(lead) :]
        return self._literal.encode(text)


def _ids_of(table: TokenTable, spellings: tuple[str, ...]) -> list[int]:
    """Return the ids of those spellings that are tokens."""
    return [token for token in map(table.id_of, spellings) if token is not None]
