"""Checks a request's options against a model, and makes the job for it."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from exlkit.chat.reply_format import ReplyFormat
from exlkit.generation.assembler import ReplyAssembler
from exlkit.generation.bans import BanGuard, banned_automaton
from exlkit.generation.channel import Channel
from exlkit.generation.generation_job import GenerationJob, Healing
from exlkit.generation.guidance import GuidanceJob
from exlkit.generation.jobs import Job
from exlkit.generation.options import Options, Prompt, constraint_name, with_changes
from exlkit.generation.processor import ProcessorRunner
from exlkit.generation.prompts import PromptEncoder, is_chat
from exlkit.generation.reply import Reply, StopConditions
from exlkit.generation.sampler import Sampler
from exlkit.text.automaton import Automaton
from exlkit.text.table import TokenTable
from exlkit.util.errors import RequestError, did_you_mean, error_context, short_repr

if TYPE_CHECKING:
    from exlkit.generation.grammar.constraint import Grammars

# How many recent lists of stops, bans or breakers are kept compiled, for requests to share.
_COMPILED_LISTS = 4
# Up to this many strings are quicker to search for one by one than with an automaton.
_FEW_STRINGS = 16

_NO_OPTIONS = Options()


class RequestBuilder:
    """Makes the generation jobs of one model. Any number of threads may use it at once."""

    def __init__(
        self,
        prompts: PromptEncoder,
        *,
        eos_ids: Collection[int],
        chat_eos_ids: Collection[int],
        defaults: Mapping[str, Any],
        adapters: Collection[str] = (),
    ) -> None:
        self.prompts = prompts
        self._table = prompts.table
        self._eos_ids = eos_ids
        self._chat_eos_ids = chat_eos_ids
        self._defaults = defaults
        self._adapters = adapters

        # A padded vocabulary has ids that stand for no text, and that must never be sampled.
        is_defined = np.zeros(prompts.vocab_size, bool)
        is_defined[self._within_vocabulary([*self._table.ids(), *eos_ids])] = True
        self._undefined_ids = np.flatnonzero(~is_defined)

        cached = lru_cache(_COMPILED_LISTS)
        self._stop_conditions = cached(partial(StopConditions, prompts.tokenizer))
        self._banned_automaton = cached(banned_automaton)
        self._boundary_tokens = cached(partial(_boundary_tokens, self._table, chat_eos_ids))

    def options(self, base: object, keywords: Mapping[str, Any]) -> Options:
        """Return a request's options: keywords over an `Options` over the model's defaults."""
        if base is None:
            base = _NO_OPTIONS
        if not isinstance(base, Options):
            raise RequestError(
                f"options is {short_repr(base)}, and should be an exlkit.Options. Pass single "
                "options as keywords."
            )
        options = with_changes(base, keywords).with_defaults(self._defaults)
        self.prompts.checked_ids(list(options.logit_bias or ()), "logit_bias")
        self.prompts.checked_ids([stop for stop in options.stops if isinstance(stop, int)], "stop")
        self.checked_adapter(options.adapter)
        return options

    def checked_adapter(self, name: object) -> str | None:
        """Return the name of the adapter that a request gets when it asks for this one."""
        if name is None:
            default: str | None = self._defaults.get("adapter")
            return default
        if isinstance(name, str) and name in self._adapters:
            return name
        if self._adapters:
            advice = did_you_mean(str(name), self._adapters)
        else:
            advice = 'Load the model with lora={"NAME": PATH}.'
        raise RequestError(f"There is no adapter named {short_repr(name)}. {advice}")

    def prompt_ids(self, prompt: Prompt, options: Options) -> list[int]:
        """Return the tokens that the job for this request would start from."""
        tokens = self.prompts.encode(prompt, options).tokens
        if self._bytes_to_heal(tokens, options):
            tokens.pop()
        return tokens

    def jobs(self, prompt: Prompt, options: Options, channel: Channel) -> list[Job]:
        """Encode a prompt, and return the job that writes its reply, and then any guide of it."""
        encoded = self.prompts.encode(prompt, options)
        tokens = encoded.tokens
        self.prompts.check_length(len(tokens), reply_tokens=0 if options.max_tokens == 0 else 1)
        model_eos_ids = self._chat_eos_ids if is_chat(prompt) else self._eos_ids
        eos_ids = encoded.extra_eos_ids.union(model_eos_ids)
        if options.ignore_eos:
            eos_ids = frozenset()
        reply_format = encoded.reply_format

        healing = None
        healed_token = None
        if healed_bytes := self._bytes_to_heal(tokens, options):
            healed_token = tokens.pop()
            healing = self._healing(healed_bytes)
        with error_context("negative_prompt"):
            guide = self._guide(options, healed_token)
        constraint = None
        if constraint_name(options) or (reply_format is not None and reply_format.must_call):
            constraint = self._grammars.constraint(options, eos_ids, reply_format)
        ban_guard = None
        if any(options.banned_strings):
            ban_guard = BanGuard(self._banned_automaton(tuple(options.banned_strings)))
        processor = None
        if options.logits_processor is not None:
            processor = ProcessorRunner(options.logits_processor, self._undefined_ids)
        hidden_tags = self._hidden_tags(reply_format, options)
        reply = Reply(
            self._stop_conditions(options.stops, options.decode_special_tokens),
            self._within_vocabulary(eos_ids),
            shows_ending=options.decode_special_tokens,
            min_tokens=options.min_tokens,
            boundary_ids=hidden_tags.keys(),
        )
        job = GenerationJob(
            tokens,
            options,
            self._sampler(tokens, options),
            reply,
            ReplyAssembler(reply_format, hidden_tags),
            channel,
            context=self.prompts.context,
            images=encoded.images,
            healing=healing,
            constraint=constraint,
            ban_guard=ban_guard,
            processor=processor,
            guide=guide,
        )
        return [job] if guide is None else [job, guide]

    def _guide(self, options: Options, healed_token: int | None) -> GuidanceJob | None:
        """Return the job for a request's negative prompt, if it has one and samples any token."""
        prompt = options.negative_prompt
        if prompt is None or options.guidance_scale is None:
            return None
        prompt_options = with_changes(options, {"images": ()}) if is_chat(prompt) else _NO_OPTIONS
        encoded = self.prompts.encode(prompt, prompt_options)
        tokens = encoded.tokens
        self.prompts.check_length(len(tokens), reply_tokens=1)
        if healed_token is not None and (tokens.pop() != healed_token or not tokens):
            raise RequestError(
                "token_healing writes the last token of both prompts again, so they must end in "
                "the same token, with another before it."
            )
        if options.max_tokens == 0:
            return None
        return GuidanceJob(tokens, options.guidance_scale, encoded.images, options.adapter)

    def _hidden_tags(self, reply_format: ReplyFormat | None, options: Options) -> dict[int, str]:
        """Return by id the tags of a chat's reply that its text leaves out as special tokens."""
        if reply_format is None or options.decode_special_tokens:
            return {}
        added = self._table.added
        tokens = [added[tag] for tag in reply_format.tags if tag in added]
        return {token.id: token.content for token in tokens if token.special}

    def _sampler(self, prompt_ids: list[int], options: Options) -> Sampler:
        dry_breakers: frozenset[int] = frozenset()
        if options.dry_multiplier:
            dry_breakers = self._boundary_tokens(tuple(options.dry_sequence_breakers))
        xtc_spared: frozenset[int] = frozenset()
        if options.xtc_probability:
            xtc_spared = self._boundary_tokens(("\n",))
        return Sampler(options, prompt_ids, self._undefined_ids, dry_breakers, xtc_spared)

    def _bytes_to_heal(self, tokens: Sequence[int], options: Options) -> bytes:
        """Return the bytes that token healing must write again, or nothing if it does not apply.

        A special token is not healed, and neither is a prompt's only token.
        """
        if not options.token_healing or len(tokens) < 2:
            return b""
        images = self.prompts.images
        if images is not None and tokens[-1] == images.token_id:
            return b""
        return self._table.all_bytes.get(tokens[-1], b"")

    def _healing(self, start: bytes) -> Healing:
        candidates = [
            token for token, data in self._table.all_bytes.items() if data.startswith(start)
        ]
        allowed = np.zeros(self.prompts.vocab_size, bool)
        allowed[self._within_vocabulary(candidates)] = True
        return Healing(allowed, len(start))

    def _within_vocabulary(self, token_ids: Collection[int]) -> list[int]:
        """Drop the ids that the tokenizer has and the model has no logits for."""
        return [token for token in token_ids if token < self.prompts.vocab_size]

    @cached_property
    def _grammars(self) -> "Grammars":
        from exlkit.generation.grammar.constraint import Grammars

        return Grammars(self._table, self.prompts.vocab_size, self._chat_eos_ids)


def _boundary_tokens(
    table: TokenTable, eos_ids: Collection[int], parts: tuple[str | int, ...]
) -> frozenset[int]:
    """Return the tokens that contain one of these texts or are these ids, and the special ones."""
    token_ids = {part for part in parts if isinstance(part, int)}
    needles = {part.encode(errors="replace") for part in parts if isinstance(part, str) and part}
    if len(needles) <= _FEW_STRINGS:
        for needle in needles:
            token_ids.update(token for token, data in table.all_bytes.items() if needle in data)
    else:
        # Latin-1 gives one character for each byte.
        automaton = Automaton(needle.decode("latin-1") for needle in needles)
        for token, data in table.all_bytes.items():
            if automaton.occurs_in(data.decode("latin-1")):
                token_ids.add(token)
    return table.special_ids.union(token_ids, eos_ids)
