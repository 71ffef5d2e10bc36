"""Checks a prompt and its options against a model, and makes the job for them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from exlkit.errors import ExlkitError, shown
from exlkit.generation.drafts import Drafter, Guesser
from exlkit.generation.generating import Event, Generation, Healing
from exlkit.generation.options import CONSTRAINTS, Options
from exlkit.generation.reply import Reply
from exlkit.generation.sampler import Sampler
from exlkit.keywords import from_keywords, is_whole
from exlkit.text.chat import Chat
from exlkit.text.template import Message
from exlkit.text.tokenizer import Tokenizer, TokenTable

if TYPE_CHECKING:
    from exlkit.generation.grammar import Grammars

Prompt = str | Sequence[int] | Sequence[Message]


class PromptTooLongError(ExlkitError):
    """Apart from the rest, for the server's error code."""


class Requests:
    def __init__(
        self,
        table: TokenTable,
        chat: Chat,
        *,
        vocab_size: int,
        context: int,
        eos_ids: Collection[int],
        chat_eos_ids: Collection[int],
        defaults: Mapping[str, float],
        new_guesser: Callable[[], Guesser] | None,
    ) -> None:
        self.table, self.chat = table, chat
        self._vocab_size, self._context, self._defaults = vocab_size, context, defaults
        self._eos_ids, self._chat_eos_ids = eos_ids, chat_eos_ids
        self._new_guesser = new_guesser
        defined = np.zeros(vocab_size, bool)
        defined[[token for token in (*table.ids(), *eos_ids) if token < vocab_size]] = True
        self._undefined_ids = np.flatnonzero(~defined)
        self._holding = lru_cache(8)(self._find_holding)

    def options(self, keywords: Mapping[str, Any]) -> Options:
        options = from_keywords(Options, keywords).with_defaults(self._defaults)
        self.checked_ids(list(options.logit_bias or ()), "logit_bias")
        self.checked_ids([stop for stop in options.stops if isinstance(stop, int)], "stop")
        return options

    def job(self, prompt: Prompt, options: Options, emit: Callable[[Event], None]) -> Generation:
        tokens, is_chat = self._encode(prompt, options)
        self.check_length(tokens, room=1)
        eos_ids = self._chat_eos_ids if is_chat else self._eos_ids
        healing = self._heal(tokens) if options.token_healing else None
        constraint = None
        if any(getattr(options, name) is not None for name in CONSTRAINTS):
            constraint = self._grammars.constraint(options, () if options.ignore_eos else eos_ids)
        breakers = (
            self._holding(tuple(options.dry_sequence_breakers)) if options.dry_multiplier else ()
        )
        spared = self._holding(("\n",)) if options.xtc_probability else ()
        return Generation(
            tokens,
            options,
            Sampler(options, tokens, self._undefined_ids, breakers, spared),
            Reply(self.table, eos_ids, options),
            context=self._context,
            emit=emit,
            healing=healing,
            constraint=constraint,
            drafter=Drafter(self._new_guesser()) if self._new_guesser else None,
        )

    def checked_ids(self, ids: Any, name: str) -> list[int]:
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(ids, list | tuple | range):
            raise ExlkitError(f"{name} is {shown(ids)}, and should be a list of token ids.")
        for token in ids:
            if not (type(token) is int or is_whole(token)) or not 0 <= token < self._vocab_size:
                spelling = self.table.spelling(token) if is_whole(token) else None
                raise ExlkitError(
                    f"{name} holds {shown(token)}{f' ({spelling})' if spelling else ''}, and this "
                    f"model's token ids are the whole numbers from 0 to {self._vocab_size - 1}."
                )
        return [int(token) for token in ids]

    def check_length(self, tokens: list[int], room: int) -> None:
        if not tokens:
            raise ExlkitError("The prompt is empty. The model needs at least one token.")
        if len(tokens) + room > self._context:
            raise PromptTooLongError(
                f"The prompt has {len(tokens)} tokens, and the context is {self._context}"
                f"{', which must hold the reply too' if room else ''}. "
                "Shorten it, or load with a larger context (-l)."
            )

    def healed_bytes(self, tokens: Sequence[int]) -> bytes:
        """Those of the last token, unless it is special or the only one."""
        return self.table.all_bytes.get(tokens[-1], b"") if len(tokens) > 1 else b""

    def _encode(self, prompt: Any, options: Options) -> tuple[list[int], bool]:
        is_chat = (
            isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
        )
        if options.tools and not is_chat:
            raise ExlkitError(
                "tools are listed by the chat template, so the prompt must be a chat."
            )
        if is_chat:
            prompt = self.chat.encode(prompt, options.tools)
        elif isinstance(prompt, str):
            prompt = Tokenizer(self.table).encode(prompt)
        elif not (isinstance(prompt, list | tuple | range) or hasattr(prompt, "tolist")):
            raise ExlkitError(
                f"The prompt is {shown(prompt)}, and should be a string, a list of token ids or "
                "a list of messages."
            )
        return self.checked_ids(prompt, "The prompt"), is_chat

    def _heal(self, tokens: list[int]) -> Healing | None:
        """Takes the last token off."""
        pieces = self.table.all_bytes
        if not (start := self.healed_bytes(tokens)):
            return None
        tokens.pop()
        allowed = np.zeros(self._vocab_size, bool)
        allowed[
            [n for n, data in pieces.items() if n < len(allowed) and data.startswith(start)]
        ] = True
        return Healing(allowed, len(start))

    def _find_holding(self, parts: tuple[str | int, ...]) -> frozenset[int]:
        """Tokens that hold any of these texts or are these ids, and the special ones."""
        found = {part for part in parts if isinstance(part, int)} | set(self._chat_eos_ids)
        for text in {
            part.encode(errors="replace") for part in parts if isinstance(part, str) and part
        }:
            found.update(token for token, data in self.table.all_bytes.items() if text in data)
        return self.table.special_ids | found

    @cached_property
    def _grammars(self) -> "Grammars":
        from exlkit.generation.grammar import Grammars

        return Grammars(self.table, self._vocab_size, self._chat_eos_ids)
