"""A job of exllamav2's dynamic generator, and the request that runs it."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from exlkit.compat.filters import Filter, FilterChain, checked_filters
from exlkit.compat.sampling import Outputs, SampledToken, Sampling, as_tensors, check_settings
from exlkit.compat.settings import Settings
from exlkit.compat.tensors import Tensor, only_row
from exlkit.compat.tokenizer import Tokenizer
from exlkit.compat.unsupported import WarnsOfIgnoredAttributes, refuse_arguments
from exlkit.compat.vision import (
    FIRST_TEMPORARY_ID,
    Embedding,
    checked_embeddings,
    resolve_temporary_ids,
)
from exlkit.generation.options import Options
from exlkit.generation.reply import Reply, StopConditions
from exlkit.generation.results import Chunk, Metrics
from exlkit.model import Model
from exlkit.util.errors import BackendError, PromptTooLongError, RequestError, errors_as
from exlkit.util.keywords import integer

# One of the dicts that `iterate` returns. Its keys depend on its "stage".
JobResult = dict[str, Any]

# exllamav2 computes a token only when it is asked for. Here the engine may be this far ahead, so
# that it works while the caller does, and a loop that is abandoned wastes little.
READ_AHEAD = 32


class DynamicJob(WarnsOfIgnoredAttributes):
    """`ExLlamaV2DynamicJob`: one completion of ids with shape (1, n), for a generator's queue.

    As there, only `stop_conditions` and `filters` end it before `max_new_tokens`, so list EOS among
    the former. With `cfg_scale` in its settings, `input_ids` is a list of two prompts, of which the
    second is the negative one. Arguments that are not implemented raise `RequestError`.
    """

    _SETTABLE = frozenset(["identifier", "gen_settings", "max_new_tokens", "min_new_tokens"])

    def __init__(
        self,
        input_ids: Tensor,
        max_new_tokens: int,
        min_new_tokens: int = 0,
        *,
        gen_settings: Settings | None = None,
        seed: int | None = None,
        stop_conditions: Iterable[str | int] | None = None,
        decode_special_tokens: bool = False,
        return_top_tokens: int = 0,
        return_logits: bool = False,
        return_probs: bool = False,
        filters: Sequence[Filter] | None = None,
        filter_prefer_eos: bool = False,
        token_healing: bool = False,
        identifier: object = None,
        banned_strings: Sequence[str] | None = None,
        embeddings: Sequence[Embedding] | None = None,
        **unsupported: Any,
    ) -> None:
        refuse_arguments(unsupported)
        with errors_as(RequestError):
            self.max_new_tokens: int = integer(0).check("max_new_tokens", max_new_tokens)
            self.min_new_tokens: int = integer(0).check("min_new_tokens", min_new_tokens)
            top_tokens = integer(0, 100).check("return_top_tokens", return_top_tokens)
        self.gen_settings = Settings() if gen_settings is None else gen_settings
        check_settings(self.gen_settings)
        self.identifier = identifier
        self._filters = checked_filters(filters)
        self._filter_prefer_eos = filter_prefer_eos
        if self._filters and banned_strings:
            raise RequestError(
                "filters cannot be combined with banned_strings, since a filter cannot take a "
                "token back. Leave one of them out."
            )
        self._negative_prompt = None
        if _is_pair(input_ids):
            input_ids, negative_ids = input_ids
            self._negative_prompt = _negative_prompt(negative_ids)
        self._prompt, images = resolve_temporary_ids(
            only_row(input_ids), checked_embeddings(embeddings)
        )
        self._outputs = Outputs(return_probs, top_tokens, return_logits)
        self._options = Options(
            stop=listed_stops(stop_conditions),
            banned_strings=banned_strings or (),
            token_healing=token_healing,
            decode_special_tokens=decode_special_tokens,
            seed=seed,
            images=images,
            ignore_eos=True,
            read_ahead=READ_AHEAD,
        )
        self._serial_number: int | None = None

    @property
    def serial_number(self) -> int | None:
        """The number that `enqueue` gave the job, or None before that."""
        return self._serial_number

    def __repr__(self) -> str:
        return f"DynamicJob(serial_number={self._serial_number}, identifier={self.identifier!r})"


class JobRun:
    """One enqueued job: it starts the job's request, and makes the results from its chunks."""

    def __init__(self, job: DynamicJob, model: Model, tokenizer: Tokenizer, serial: int) -> None:
        """Check the job against the model, so that a bad one is refused as it is enqueued."""
        check_settings(job.gen_settings)
        _guidance(job)
        context = model.info.context
        if not job._prompt:
            raise RequestError("input_ids is empty. The model needs at least one token.")
        longest = max(len(job._prompt), len(job._negative_prompt or ()))
        self._room = context - longest
        if self._room <= 0:
            raise PromptTooLongError(
                f"input_ids has {longest} tokens, and the context is {context}, which must hold "
                "the reply too. Shorten it, or load with a larger context.",
                tokens=longest,
                limit=context - 1,
            )
        options = job._options
        self._prompt_length = len(model.encode(job._prompt, options))
        self._is_healed = self._prompt_length < len(job._prompt)
        job._serial_number = serial
        self.job = job
        self._model = model
        self._tokenizer = tokenizer
        self._reply = Reply(
            StopConditions(model.tokenizer, options.stops, options.decode_special_tokens)
        )
        self._token_count = 0
        self._reported_progress = 0
        self._held: list[SampledToken] = []  # tokens whose text the reply is holding back
        self._texts: list[str] = []

    def start(self, adapter: str | None) -> JobResult:
        """Submit the request, which becomes `self.stream`, and return the "started" result."""
        job = self.job
        # A healed token counts as the prompt's, and exllamav2 always samples one token.
        healed_tokens = len(job._prompt) - self._prompt_length
        self._max_tokens = healed_tokens + min(max(job.max_new_tokens, 1), self._room)
        self._filter_chain = self._make_filter_chain()
        min_tokens = healed_tokens
        # A filter may force a stop token early, so the chain sees to `min_new_tokens` itself.
        if self._filter_chain is None:
            min_tokens += job.min_new_tokens
        self._sampling = Sampling(
            self._model,
            self._tokenizer,
            job.gen_settings,
            job._outputs,
            job._options.seed,
            filters=self._filter_chain,
        )
        self.stream = self._model.stream(
            job._prompt,
            job._options,
            max_tokens=self._max_tokens,
            min_tokens=min(min_tokens, self._max_tokens),
            adapter=adapter,
            **_guidance(job),
            **self._sampling.options,
        )
        return self._result("started")

    def prefill_results(self) -> list[JobResult]:
        """Return a "prefill" result if more of the prompt has been computed since the last."""
        progress = self.stream.progress
        if progress.done <= self._reported_progress:
            return []
        self._reported_progress = progress.done
        counts = {"curr_progress": progress.done, "max_progress": progress.total}
        return [self._result("prefill") | counts]

    def streaming_result(self, chunk: Chunk | None) -> JobResult:
        """Return the result for the stream's next chunk. The last still needs `add_summary`."""
        if chunk is None or not chunk.token_ids:
            raise BackendError("The model was closed in the middle of a job.")
        position = self._prompt_length + self._token_count
        sampled = self._sampling.take(chunk, position)
        prompt_bytes = 0
        if self._is_healed and self._token_count == 0:
            prompt_bytes = len(self._model.tokenizer.token_bytes(self.job._prompt[-1]))
        self._token_count += 1

        text, finish_reason = self._reply.push(sampled.token, prompt_bytes)
        ends_filter = self._filter_chain is not None and self._filter_chain.end_position == position
        if finish_reason is None and (ends_filter or self._token_count == self._max_tokens):
            held_text, finish_reason = self._reply.finish("length")
            text += held_text
        self._texts.append(text)

        result = self._result("streaming")
        is_stop_token = self._reply.is_ending(sampled.token, prompt_bytes)
        if is_stop_token:
            result["held"] = self._tensors([sampled])
        else:
            self._held.append(sampled)
        if finish_reason is not None:
            result |= self._ending(sampled.token if is_stop_token else None)
            self.stream.cancel()
        if text:
            result["text"] = text
        is_released = finish_reason is not None or not self._reply.is_holding
        if self._held and is_released:
            result |= self._tensors(self._held)
            self._held = []
        return result

    def add_summary(self, result: JobResult, metrics: Metrics) -> None:
        """Add the counts and times of the whole job to its last result."""
        prompt_tokens = len(self.job._prompt)
        queue_seconds = metrics.queue_seconds or 0.0
        result["full_completion"] = "".join(self._texts)
        result["new_tokens"] = self._prompt_length + self._token_count - prompt_tokens
        result["prompt_tokens"] = prompt_tokens
        result["cached_tokens"] = metrics.cached_tokens
        result["cached_pages"] = metrics.cached_tokens // self._model.status.page_size
        result["time_enqueued"] = queue_seconds
        result["time_prefill"] = (metrics.first_token_seconds or 0.0) - queue_seconds
        result["time_generate"] = metrics.decode_seconds
        if metrics.drafted_tokens:
            result["accepted_draft_tokens"] = metrics.accepted_tokens
            result["rejected_draft_tokens"] = metrics.drafted_tokens - metrics.accepted_tokens

    def _make_filter_chain(self) -> FilterChain | None:
        job = self.job
        if not job._filters:
            return None
        return FilterChain(
            job._filters,
            start=len(job._prompt),
            min_length=len(job._prompt) + job.min_new_tokens,
            stop_ids=self._reply.ending_ids,
            preferred_id=self._tokenizer.eos_token_id if job._filter_prefer_eos else None,
        )

    def _ending(self, stop_token: int | None) -> JobResult:
        ending: JobResult = {"eos": True}
        if stop_token is not None:
            spelling = self._model.tokenizer.token_bytes(stop_token).decode(errors="replace")
            ending["eos_reason"] = "stop_token"
            ending["eos_triggering_token_id"] = stop_token
            ending["eos_triggering_token_str"] = spelling
        elif self._reply.matched is not None:
            ending["eos_reason"] = "stop_string"
            ending["eos_triggering_string"] = self._reply.matched
        elif self._token_count == self._max_tokens:
            ending["eos_reason"] = "max_new_tokens"
        else:
            ending["eos_reason"] = "end_filter"
        return ending

    def _result(self, stage: str) -> JobResult:
        job = self.job
        result = {"job": job, "stage": stage, "eos": False, "serial": job.serial_number}
        if job.identifier is not None:
            result["identifier"] = job.identifier
        return result

    def _tensors(self, tokens: Sequence[SampledToken]) -> JobResult:
        return as_tensors(tokens, self.job._outputs, self._model.info.vocab_size)


def _is_pair(input_ids: Any) -> bool:
    """Return whether this is a list of two prompts, each with a shape like (1, n)."""
    is_list = isinstance(input_ids, list | tuple)
    return is_list and len(input_ids) == 2 and all(np.ndim(ids) == 2 for ids in input_ids)


def _negative_prompt(input_ids: Any) -> list[int]:
    token_ids = only_row(input_ids)
    if any(isinstance(token, int) and token >= FIRST_TEMPORARY_ID for token in token_ids):
        raise RequestError("The second prompt of a pair has an image. Only the first may have one.")
    return token_ids


def _guidance(job: DynamicJob) -> dict[str, Any]:
    """Return the options for a job's classifier-free guidance, or raise if it has only half."""
    scale = job.gen_settings.cfg_scale
    if (scale is None) != (job._negative_prompt is None):
        raise RequestError(
            "cfg_scale goes with a pair of prompts, and this job has only one of the two. Give "
            "both or neither."
        )
    return {"guidance_scale": scale, "negative_prompt": job._negative_prompt}


def listed_stops(stop_conditions: Iterable[str | int] | None) -> list[str | int]:
    """Return stop conditions as a list. A lone string is one of them, and not its letters."""
    if isinstance(stop_conditions, str):
        return [stop_conditions] if stop_conditions else []
    return [] if stop_conditions is None else list(stop_conditions)
