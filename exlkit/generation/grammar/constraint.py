"""Keeps a reply within a JSON Schema, a regular expression, a list or a grammar, by llguidance."""

import json
from collections.abc import Collection, Sequence

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark
from numpy.typing import NDArray

from exlkit.generation.options import CONSTRAINTS, Options
from exlkit.text.json_rules import JSON_RULES
from exlkit.text.table import TokenTable
from exlkit.util.errors import ExlkitError


class Constraint:
    """One request's place in its grammar."""

    def __init__(
        self, matcher: LLMatcher, size: int, ends: Sequence[int], eos: Sequence[int]
    ) -> None:
        self._matcher, self._size = matcher, size
        self._ends = [token for token in ends if token < size]
        self._eos = [token for token in eos if token < size]

    @property
    def is_finished(self) -> bool:
        """The document is complete, and nothing can follow it."""
        return self._matcher.is_stopped()

    @property
    def can_end_itself(self) -> bool:
        return bool(self._eos)

    def allowed(self) -> NDArray[np.bool_]:
        packed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(packed, count=self._size, bitorder="little").view(np.bool_)
        allowed[self._ends] = False
        allowed[self._eos] = self._matcher.is_accepting()
        return allowed

    def push(self, token: int) -> None:
        if token not in self._eos:
            self._matcher.consume_token(token)
            self._check()

    def pop(self, count: int) -> None:
        self._matcher.rollback(count)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ExlkitError(f"The grammar cannot go on: {_brief(self._matcher.get_error())}")


class Grammars:
    """Makes constraints for one model. `ends` is every token that can end any of its replies."""

    def __init__(self, table: TokenTable, vocab_size: int, ends: Collection[int]) -> None:
        self._vocab_size, self._ends = vocab_size, sorted(ends)
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Tokens(table, vocab_size)))

    def constraint(self, options: Options, eos_ids: Collection[int]) -> Constraint:
        (name,) = (name for name in CONSTRAINTS if getattr(options, name) is not None)
        try:
            matcher = LLMatcher(self._tokenizer, _source(options), log_level=0)
            problem = matcher.get_error() or "; ".join(matcher.get_grammar_warnings())
        except Exception as error:  # its GBNF reader raises plain Exception
            problem = str(error)
        if problem:
            raise ExlkitError(f"This {name} cannot be enforced: {_brief(problem)}")
        return Constraint(matcher, self._vocab_size, self._ends, sorted(eos_ids))


def _source(options: Options) -> str:
    if options.schema is not None:
        return LLMatcher.grammar_from_json_schema(options.schema | {"x-guidance": JSON_RULES})
    if options.regex is not None:
        return LLMatcher.grammar_from_regex(options.regex)
    if options.choices is not None:
        listed = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in options.choices)
        return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {listed}")
    text = options.grammar or ""
    is_gbnf = any(line.replace(" ", "").startswith("root::=") for line in text.splitlines())
    return LLMatcher.grammar_from_lark(gbnf_to_lark(text) if is_gbnf else text)


def _brief(message: str) -> str:
    return message.partition("<state>")[0].strip()[:600]


class _Tokens:
    """exlkit's own table in the form that llguidance reads, so that both see the same bytes."""

    bos_token_id = None

    def __init__(self, table: TokenTable, vocab_size: int) -> None:
        self._table = table
        self._plain = {n: data for n, data in table.all_bytes.items() if n < vocab_size and data}
        self._id_of = {data: token for token, data in self._plain.items()}
        self._longest = max(map(len, self._id_of))
        # Its EOS is one past the vocabulary. The real ones differ by request, and are masked above.
        self.eos_token_id = vocab_size
        self.special_token_ids = [n for n in range(vocab_size + 1) if n not in self._plain]
        self.tokens = [
            self._plain.get(token) or table.token_bytes(token) or f"<[{token}]>".encode()
            for token in range(vocab_size + 1)
        ]

    def __call__(self, data: bytes | str) -> list[int]:
        """Tokens for text that the grammar forces. They must spell it exactly."""
        data = data.encode() if isinstance(data, str) else data
        usual = self._table.encode(data.decode(errors="replace"))
        if b"".join(self._plain.get(token, b"\xff") for token in usual) == data:
            return usual
        tokens, start = [], 0  # encoding put a space in front, or found a special token
        while start < len(data):
            ends = range(min(len(data), start + self._longest), start, -1)
            end = next((end for end in ends if data[start:end] in self._id_of), start + 1)
            tokens += [self._id_of[data[start:end]]] if data[start:end] in self._id_of else []
            start = end
        return tokens
