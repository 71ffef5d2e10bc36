"""Prepares the jobs of `Model.score`."""

from collections.abc import Sequence
from typing import Any

from exlkit.generation.logits_jobs import PrefillJob, ScoringJob
from exlkit.generation.options import Options, Prompt
from exlkit.generation.pages import common_prefix_length
from exlkit.generation.prompts import PromptEncoder, is_chat
from exlkit.util.errors import RequestError, error_context


def scoring_jobs(
    encoder: PromptEncoder, prompt: Prompt, continuations: Sequence[Any], options: Options
) -> tuple[PrefillJob | None, list[ScoringJob | None]]:
    """Return a job to run first, and then one for each continuation that is not empty.

    The first puts what the others share into the cache, if they share anything. Without it they
    would all be admitted beside the prompt's last chunk, and each compute that chunk again.
    """
    encoded = encoder.encode(prompt, options)
    encoder.check_length(len(encoded.tokens), reply_tokens=0)
    splitter = _Splitter(encoder, prompt, encoded.tokens)
    shared = PrefillJob(encoded.tokens[:-1], encoded.images, options.adapter)

    jobs: list[ScoringJob | None] = []
    for index, continuation in enumerate(continuations):
        with error_context(f"continuations[{index}]"):
            context, scored = splitter.split(continuation)
            encoder.check_length(len(context) + len(scored), reply_tokens=0)
        job = None
        if scored:
            alternatives = options.logprobs or 0
            job = ScoringJob(context, scored, alternatives, encoded.images, options.adapter)
            job.cache_group = shared.cache_group
        jobs.append(job)
    if not shared.tokens or len(jobs) < 2:
        return None, jobs
    return shared, jobs


class _Splitter:
    """Tokenises the continuations of one prompt."""

    def __init__(self, encoder: PromptEncoder, prompt: Prompt, prompt_ids: list[int]) -> None:
        self._encoder = encoder
        self._prompt = prompt
        self._prompt_ids = prompt_ids

    def split(self, continuation: Any) -> tuple[list[int], list[int]]:
        """Return the tokens to condition on, and the tokens to score after them.

        A token that spans the prompt's end and the continuation's start is among those scored.
        """
        if not isinstance(continuation, str):
            return self._prompt_ids, self._encoder.checked_ids(continuation, "The continuation")
        self._encoder.check_size(len(continuation))
        whole = self._encoder.checked_ids(self._encode_together(continuation), "The continuation")
        shared = common_prefix_length(self._prompt_ids, whole)
        if shared == 0:
            raise RequestError(
                "It merges with the prompt's first token, so nothing is left to predict it from. "
                "Lengthen the prompt, or give token ids."
            )
        return whole[:shared], whole[shared:]

    def _encode_together(self, text: str) -> list[int]:
        tokenizer = self._encoder.tokenizer
        prompt_ids = self._prompt_ids
        if isinstance(self._prompt, str):
            return tokenizer.encode(self._prompt + text)
        if is_chat(self._prompt):
            # No token spans a special one, so only the chat's end need be encoded again.
            special_ids = tokenizer.special_token_ids
            start = max(
                (index for index, token in enumerate(prompt_ids) if token in special_ids), default=0
            )
            end_text = tokenizer.decode(prompt_ids[start:], decode_special_tokens=True)
            if tokenizer.encode(end_text, add_bos=False) == prompt_ids[start:]:
                return prompt_ids[:start] + tokenizer.encode(end_text + text, add_bos=False)
        return prompt_ids + self._encode_alone(text)

    def _encode_alone(self, text: str) -> list[int]:
        """Encode text that follows fixed ids, without the space that may be put before a text."""
        tokenizer = self._encoder.tokenizer
        if self._encoder.table.vocabulary.adds_space:
            anchor = tokenizer.encode("\n", add_bos=False)
            anchored = tokenizer.encode("\n" + text, add_bos=False)
            if anchored[: len(anchor)] == anchor:
                return anchored[len(anchor) :]
        return tokenizer.encode(text, add_bos=False)
