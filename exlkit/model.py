"""The public face: load a model, and generate from it."""

import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from queue import SimpleQueue
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from exlkit.backend_choice import start_backend
from exlkit.backends.protocol import Backend
from exlkit.errors import ExlkitError, shown
from exlkit.generation.engine import Engine
from exlkit.generation.jobs import PAUSED, Event, Generation, Scoring
from exlkit.generation.options import Options
from exlkit.generation.reply import Reply
from exlkit.generation.results import Chunk, Result
from exlkit.generation.sampler import Sampler
from exlkit.generation.stream import Channel, Stream
from exlkit.generation.worker import Worker
from exlkit.info import ModelInfo, ModelName, open_model
from exlkit.keywords import from_keywords, is_whole
from exlkit.settings import Settings
from exlkit.text.chat import Chat
from exlkit.text.template import Message
from exlkit.text.tokenizer import Tokenizer, TokenTable

Prompt = str | Sequence[int] | Sequence[Message]

_log = logging.getLogger(__name__)


def load(model: ModelName = None, **settings: Any) -> "Model":
    """Loads a folder, a hub name with an optional @revision, or with no name the starter model.

    The keywords are listed in docs/python.md. An unknown one raises.
    """
    chosen = from_keywords(Settings, settings)
    checkpoint, chat, info = open_model(model, chosen)
    for warning in info.warnings:
        _log.warning("%s", warning)
    checkpoint.tokens.encode("")  # a damaged tokenizer should fail here, not on the first prompt
    backend, info = start_backend(checkpoint, info, chosen)
    _log.info(
        "%s, %s at %.2f bits a weight, on %s",
        *(info.architecture, info.format, info.bits_per_weight, backend.description),
    )
    _log.info("Context %d tokens; RoPE with %s", info.context, info.rope)
    return Model(info, checkpoint.tokens, chat, backend, chosen.reuse_prefix)


def backend_of(model: "Model") -> Backend:
    """For the benchmarks, which report more than the public API promises."""
    return model._worker.engine.backend


def table_of(model: "Model") -> TokenTable:
    return model._table


def paced_chunks(model: "Model", prompt: Prompt, options: Mapping[str, Any]) -> Iterator[Chunk]:
    """For readers that may stop without saying so: the engine stays at most a few tokens ahead.

    Returns when the first chunk is ready. Dropping the iterator cancels the request.
    """
    events: SimpleQueue[Event] = SimpleQueue()
    job = model._job(prompt, model._options(options), events.put)
    job.pause_every = 32

    def chunks() -> Iterator[Chunk]:
        try:
            model._worker.submit([job])
            event = events.get()
            if not isinstance(event, Exception):
                yield PAUSED  # taken below, so that the generator has started
            while isinstance(event, Chunk):
                if event is PAUSED:
                    model._worker.submit([job])
                else:
                    yield event
                event = events.get()
            if isinstance(event, Exception):
                raise event
        finally:
            job.cancelled = True

    started = chunks()
    next(started)
    return started


class Model:
    """A loaded model, made by `load`. Any number of threads and tasks may use it at once."""

    def __init__(
        self, info: ModelInfo, table: TokenTable, chat: Chat, backend: Backend, reuse_prefix: bool
    ) -> None:
        self.info = info
        self.tokenizer = Tokenizer(table)
        self.backend = backend.description
        self._table, self._chat = table, chat
        defined = np.zeros(info.vocab_size, bool)
        defined[[n for n in (*table.ids(), *info.eos_token_ids) if n < info.vocab_size]] = True
        self._undefined_ids = np.flatnonzero(~defined)
        self._worker = Worker(Engine(backend, reuse_prefix))
        self._close = weakref.finalize(self, self._worker.close)

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Starts a reply to raw text, token ids or chat messages. The keywords are `Options`."""
        job, stream = self._prepare(prompt, self._options(options))
        self._worker.submit([job])
        return stream

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        return self.stream(prompt, **options).result

    def generate_many(self, prompts: Iterable[Prompt], **options: Any) -> list[Result]:
        """Runs the prompts batched, and gives their results in the same order."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise ExlkitError(f"prompts is {shown(prompts)}, and should be a list of prompts.")
        chosen, prepared = self._options(options), []
        for index, prompt in enumerate(prompts):
            try:
                prepared.append(self._prepare(prompt, chosen))
            except ExlkitError as error:
                raise ExlkitError(f"prompts[{index}]: {error}") from None
        try:
            self._worker.submit([job for job, _ in prepared])
            return [stream.result for _, stream in prepared]
        finally:
            for _, stream in prepared:
                stream.cancel()

    def logits(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """[len(token_ids), vocab_size]: row i scores the token after position i."""
        tokens = self._checked_ids(token_ids, "token_ids")
        self._check_length(tokens, room=0)
        job = Scoring(tokens, self.info.vocab_size)
        try:
            self._worker.submit([job])
            return job.logits.result()
        except CancelledError:
            raise ExlkitError("The model was closed before the logits were ready.") from None
        finally:
            job.cancelled = True

    def close(self) -> None:
        """Cancels every request and frees the weights."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _options(self, keywords: Mapping[str, Any]) -> Options:
        options = from_keywords(Options, keywords).with_defaults(self.info.sampling_defaults)
        self._checked_ids(list(options.logit_bias or ()), "logit_bias")
        self._checked_ids([stop for stop in options.stops if isinstance(stop, int)], "stop")
        return options

    def _prepare(self, prompt: Prompt, options: Options) -> tuple[Generation, Stream]:
        channel = Channel()
        job = self._job(prompt, options, channel.put)
        return job, Stream(job, channel, self)

    def _job(self, prompt: Prompt, options: Options, emit: Callable[[Event], None]) -> Generation:
        eos_ids = self.info.eos_token_ids
        given: Any = prompt
        if isinstance(prompt, str):
            given = self.tokenizer.encode(prompt)
        elif isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            given, eos_ids = self._chat.encode(given), self.info.chat_eos_token_ids
        elif not isinstance(prompt, list | tuple | range | np.ndarray):
            raise ExlkitError(
                f"The prompt is {shown(prompt)}, and should be a string, a list of token ids or "
                "a list of messages."
            )
        tokens = self._checked_ids(given, "The prompt")
        self._check_length(tokens, room=1)
        return Generation(
            tokens,
            Sampler(options, tokens, self._undefined_ids),
            Reply(self._table, eos_ids, options),
            max_tokens=options.max_tokens,
            context=self.info.context,
            emit=emit,
        )

    def _checked_ids(self, ids: Any, name: str) -> list[int]:
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(ids, list | tuple | range):
            raise ExlkitError(f"{name} is {shown(ids)}, and should be a list of token ids.")
        for token in ids:
            if not (type(token) is int or is_whole(token)) or not 0 <= token < self.info.vocab_size:
                spelling = self._table.spelling(token) if is_whole(token) else None
                raise ExlkitError(
                    f"{name} holds {shown(token)}{f' ({spelling})' if spelling else ''}, and this "
                    f"model's token ids are the whole numbers from 0 to {self.info.vocab_size - 1}."
                )
        return [int(token) for token in ids]

    def _check_length(self, tokens: list[int], room: int) -> None:
        if not tokens:
            raise ExlkitError("The prompt is empty. The model needs at least one token.")
        if len(tokens) + room > self.info.context:
            raise ExlkitError(
                f"The prompt has {len(tokens)} tokens, and the context is {self.info.context}"
                f"{', which must hold the reply too' if room else ''}. "
                "Shorten it, or load with a larger context (-l)."
            )
