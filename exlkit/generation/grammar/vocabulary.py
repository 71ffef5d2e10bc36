"""Presents exlkit's token table to llguidance, so that both see the same bytes."""

from exlkit.text.table import TokenTable


class Vocabulary:
    """The interface that llguidance's `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, table: TokenTable, vocab_size: int) -> None:
        self._table = table
        self._text_tokens = {
            token: data for token, data in table.all_bytes.items() if token < vocab_size and data
        }
        self._token_of = {data: token for token, data in self._text_tokens.items()}
        self._longest = max(map(len, self._token_of))
        # The real EOS tokens differ by request, so `Constraint` masks them itself, and llguidance
        # is given one that lies past the vocabulary.
        self.eos_token_id = vocab_size
        all_tokens = range(vocab_size + 1)
        self.special_token_ids = [token for token in all_tokens if token not in self._text_tokens]
        self.tokens = [self._spelling(token) for token in all_tokens]

    def __call__(self, text: bytes | str) -> list[int]:
        """Tokenise text that the grammar forces. The tokens must spell it exactly."""
        data = text.encode() if isinstance(text, str) else text
        tokens = self._table.encode(data.decode(errors="replace"))
        # The byte 0xFF is in no text, so a special token never counts as a match.
        if b"".join(self._text_tokens.get(token, b"\xff") for token in tokens) == data:
            return tokens
        # The tokenizer put a space in front, or found a special token.
        return self._encode_greedily(data)

    def _spelling(self, token: int) -> bytes:
        if token in self._text_tokens:
            return self._text_tokens[token]
        return self._table.token_bytes(token) or f"<[{token}]>".encode()

    def _encode_greedily(self, data: bytes) -> list[int]:
        """Take the longest token at each position. A byte that begins no token is skipped."""
        tokens = []
        start = 0
        while start < len(data):
            for end in range(min(len(data), start + self._longest), start, -1):
                if data[start:end] in self._token_of:
                    tokens.append(self._token_of[data[start:end]])
                    break
            start = end
        return tokens
