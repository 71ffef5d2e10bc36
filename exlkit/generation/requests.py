"""Checks a prompt and its options against a model, and makes the job for them."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from exlkit.chat.formatter import ChatFormatter, Tools
from exlkit.chat.messages import (
    Message,
    as_parts,
    image_sources,
    normalize_message,
)
from exlkit.generation.drafts import Drafter, DraftProposer
from exlkit.generation.generation_job import Event, GenerationJob, Healing
from exlkit.generation.options import CONSTRAINTS, Options
from exlkit.generation.prompt_images import ImageSource, PromptImages
from exlkit.generation.reply import Reply
from exlkit.generation.sampler import Sampler
from exlkit.text.table import TokenTable
from exlkit.text.tokenizer import Tokenizer
from exlkit.util.errors import ExlkitError, PromptTooLongError, short_repr
from exlkit.util.keywords import from_keywords, is_integer

if TYPE_CHECKING:
    from exlkit.generation.grammar.constraint import Grammars

Prompt = str | Sequence[int] | Sequence[Message]

# Text far beyond what could fit is refused before it is tokenised, which takes time and memory.
_SPARE_CHARACTERS, _CHARACTERS_A_TOKEN = 1_000_000, 16


class RequestBuilder:
    def __init__(
        self,
        table: TokenTable,
        chat: ChatFormatter,
        *,
        vocab_size: int,
        context: int,
        eos_ids: Collection[int],
        chat_eos_ids: Collection[int],
        defaults: Mapping[str, float],
        new_proposer: Callable[[], DraftProposer] | None,
        images: ImageSource | None,
    ) -> None:
        self.table, self.chat, self.images = table, chat, images
        self._vocab_size, self._context, self._defaults = vocab_size, context, defaults
        self._eos_ids, self._chat_eos_ids = eos_ids, chat_eos_ids
        self._new_proposer = new_proposer
        defined = np.zeros(vocab_size, bool)
        defined[[token for token in (*table.ids(), *eos_ids) if token < vocab_size]] = True
        self._undefined_ids = np.flatnonzero(~defined)
        self._holding = lru_cache(8)(self._find_holding)

    def options(self, keywords: Mapping[str, Any]) -> Options:
        options = from_keywords(Options, keywords).with_defaults(self._defaults)
        self.checked_ids(list(options.logit_bias or ()), "logit_bias")
        self.checked_ids([stop for stop in options.stops if isinstance(stop, int)], "stop")
        return options

    def job(self, prompt: Prompt, options: Options, emit: Callable[[Event], None]) -> GenerationJob:
        tokens, pictures = self.encode(prompt, options.tools)
        self.check_length(tokens, room=1)
        eos_ids = self._chat_eos_ids if _is_chat(prompt) else self._eos_ids
        healing = self._heal(tokens) if options.token_healing else None
        constraint = None
        if any(getattr(options, name) is not None for name in CONSTRAINTS):
            constraint = self._grammars.constraint(options, () if options.ignore_eos else eos_ids)
        breakers = (
            self._holding(tuple(options.dry_sequence_breakers)) if options.dry_multiplier else ()
        )
        spared = self._holding(("\n",)) if options.xtc_probability else ()
        return GenerationJob(
            tokens,
            options,
            Sampler(options, tokens, self._undefined_ids, breakers, spared),
            Reply(self.table, eos_ids, options),
            context=self._context,
            emit=emit,
            healing=healing,
            constraint=constraint,
            pictures=pictures,
            drafter=Drafter(self._new_proposer()) if self._new_proposer else None,
        )

    def prompt_ids(self, prompt: Prompt, options: Options) -> list[int]:
        tokens, _ = self.encode(prompt, options.tools)
        if options.token_healing and self.healed_bytes(tokens):
            tokens.pop()
        return tokens

    def checked_ids(self, ids: Any, name: str) -> list[int]:
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(ids, list | tuple | range):
            raise ExlkitError(f"{name} is {short_repr(ids)}, and should be a list of token ids.")
        for token in ids:
            if not (type(token) is int or is_integer(token)) or not 0 <= token < self._vocab_size:
                spelling = self.table.spelling(token) if is_integer(token) else None
                raise ExlkitError(
                    f"{name} holds {short_repr(token)}{f' ({spelling})' if spelling else ''}, "
                    "and this "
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
                "Shorten it, or load with a larger context (-l).",
                tokens=len(tokens),
                limit=self._context - room,
            )

    def healed_bytes(self, tokens: Sequence[int]) -> bytes:
        """Those of the last token, unless it is special or the only one."""
        if len(tokens) < 2 or (self.images and tokens[-1] == self.images.token_id):
            return b""
        return self.table.all_bytes.get(tokens[-1], b"")

    def encode(self, prompt: Any, tools: Tools = None) -> tuple[list[int], PromptImages | None]:
        if _is_chat(prompt):
            return self._encode_chat(prompt, tools)
        if tools:
            raise ExlkitError(
                "tools are listed by the chat template, so the prompt must be a chat."
            )
        if isinstance(prompt, str):
            self._check_size(len(prompt))
            prompt = Tokenizer(self.table).encode(prompt)
        elif not (isinstance(prompt, list | tuple | range) or hasattr(prompt, "tolist")):
            raise ExlkitError(
                f"The prompt is {short_repr(prompt)}, and should be a string, a list of token "
                "ids or "
                "a list of messages."
            )
        tokens = self.checked_ids(prompt, "The prompt")
        if self.images and self.images.token_id in tokens:
            raise self._no_image()
        return tokens, None

    def _encode_chat(self, prompt: Any, tools: Tools) -> tuple[list[int], PromptImages | None]:
        messages = [normalize_message(message, index) for index, message in enumerate(prompt)]
        texts = [part.get("text", "") for one in messages for part in as_parts(one["content"])]
        self._check_size(sum(map(len, texts)))
        sources = image_sources(messages)
        if self.images is None:
            if sources:
                raise ExlkitError("This model reads only text, and a message has an image.")
            return self.checked_ids(self.chat.encode(messages, tools), "The prompt"), None

        placeholder = self.table.spelling(self.images.token_id) or "\0"
        if any(placeholder in text for text in texts):
            raise self._no_image()
        began = time.perf_counter()
        images = [self.images.encode(source) for source in sources]
        seconds = time.perf_counter() - began

        def expand(text: str) -> str:
            first, *rest = text.split(placeholder)
            if len(rest) != len(images):
                raise ExlkitError(
                    f"The template in {self.chat.source} wrote {len(rest)} image placeholders for "
                    f"{len(images)} images, so the model would not see them all. Many templates "
                    "take images only from user messages."
                )
            return first + "".join(
                one.text + after for one, after in zip(images, rest, strict=True)
            )

        tokens = self.checked_ids(self.chat.encode(messages, tools, expand), "The prompt")
        # LLaVA's templates write no BOS, and leave it to the processor's tokenizer.
        if self.table.prefix_id is not None and tokens[:1] != [self.table.prefix_id]:
            tokens.insert(0, self.table.prefix_id)
        return tokens, PromptImages(tokens, images, self.images, seconds) if images else None

    def _no_image(self) -> ExlkitError:
        assert self.images is not None
        return ExlkitError(
            f"The prompt has the placeholder {self.table.spelling(self.images.token_id)} with no "
            'image. Remove it, and give a message a part like {"type": "image", "image": PATH}.'
        )

    def _check_size(self, characters: int) -> None:
        if characters > (limit := _SPARE_CHARACTERS + _CHARACTERS_A_TOKEN * self._context):
            raise PromptTooLongError(
                f"The prompt has {characters:,} characters, and the limit for a context of "
                f"{self._context} tokens is {limit:,}. Shorten it, or load with a larger context.",
                tokens=characters // _CHARACTERS_A_TOKEN,
                limit=self._context - 1,
            )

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
        from exlkit.generation.grammar.constraint import Grammars

        return Grammars(self.table, self._vocab_size, self._chat_eos_ids)


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
