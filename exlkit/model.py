"""`load` and `Model`, which are what most programs use."""

import logging
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar, Unpack

import numpy as np
from numpy.typing import NDArray

from exlkit.backends.protocol import Backend
from exlkit.chat.fitting import fit_messages
from exlkit.chat.messages import Message
from exlkit.generation.channel import Channel
from exlkit.generation.draft_model import ModelProposer
from exlkit.generation.drafts import DraftProposer, NgramProposer
from exlkit.generation.engine import Engine
from exlkit.generation.logits_jobs import LogitsJob, PrefillJob
from exlkit.generation.options import OptionKeywords, Options, Prompt
from exlkit.generation.prompts import PromptEncoder, is_chat
from exlkit.generation.requests import RequestBuilder
from exlkit.generation.results import Result, TokenLogprob
from exlkit.generation.scoring import scoring_jobs
from exlkit.generation.status import Status
from exlkit.generation.stream import Stream
from exlkit.generation.worker import Worker
from exlkit.loading.backend_choice import start_backend, start_draft_backend, vision_device
from exlkit.loading.info import ModelInfo
from exlkit.loading.opening import ModelName, OpenedModel, open_model
from exlkit.loading.settings import LoadKeywords, Settings
from exlkit.text.tokenizer import Tokenizer
from exlkit.util.errors import RequestError, error_context, errors_as, short_repr
from exlkit.util.keywords import from_keywords, integer
from exlkit.vision.encoder import ImageEncoder

MessageT = TypeVar("MessageT", bound=Message)

_log = logging.getLogger(__name__)


def load(model: ModelName = None, **keywords: Unpack[LoadKeywords]) -> "Model":
    """Load a model, on the GPUs if there are any and otherwise on the CPU.

    `model` is a folder, or a hub name with an optional @revision. With None it is the starter
    model. docs/reference.md describes the keywords.

    Raises `CheckpointError` if the files are missing, damaged or unsupported, `BackendError` if the
    backend cannot start, and `ExlkitError` for a bad keyword.
    """
    settings = from_keywords(Settings, keywords)
    opened = open_model(model, settings)
    for warning in opened.info.warnings:
        _log.warning("%s", warning)

    backend, info = start_backend(opened)
    _log.info(
        "%s, %s at %.2f bits a weight, on %s",
        info.architecture,
        info.format,
        info.bits_per_weight,
        backend.description,
    )
    _log.info("Context %d tokens; RoPE with %s", info.context, info.rope)
    try:
        requests = _request_builder(opened, vision_device(info))
        proposer = _start_proposer(opened, info, backend)
    except BaseException:
        backend.close()
        raise
    return Model(info, requests, Worker(Engine(backend, settings.reuse_prefix, proposer)))


def _request_builder(opened: OpenedModel, image_device: str) -> RequestBuilder:
    checkpoint = opened.checkpoint
    info = opened.info
    images = None
    if checkpoint.vision is not None:
        image_options = opened.settings.image_options or {}
        images = ImageEncoder(
            checkpoint, checkpoint.vision, info.context, image_options, image_device
        )
    prompts = PromptEncoder(
        checkpoint.tokens,
        opened.chat,
        images,
        vocab_size=info.vocab_size,
        context=info.context,
        text_only_class=checkpoint.text_only_class,
    )
    return RequestBuilder(
        prompts,
        eos_ids=info.eos_token_ids,
        chat_eos_ids=info.chat_eos_token_ids,
        defaults={**info.sampling_defaults, "adapter": opened.settings.default_adapter},
        adapters=info.adapters,
    )


def _start_proposer(opened: OpenedModel, info: ModelInfo, backend: Backend) -> DraftProposer | None:
    if opened.draft is not None:
        return ModelProposer(start_draft_backend(opened.draft, info, backend), info.vocab_size)
    return NgramProposer() if opened.settings.ngram_draft else None


class Model:
    """A loaded model, made by `load`. Any number of threads and tasks may use it at once.

    A prompt is raw text, a list of token ids, or a list of OpenAI-style messages. Options are given
    as keywords, as an `Options`, or as both, in which case the keywords win.

    Every call raises `RequestError` for a bad prompt or option, `PromptTooLongError` for a prompt
    that does not fit the context, and `BackendError` if the backend fails or the model is closed.

    Attributes:
        info: What the model is, and how it runs.
        tokenizer: The model's tokenizer.
        backend: A description of what runs the model, such as "cpu (avx2, 4 threads)".
    """

    def __init__(self, info: ModelInfo, requests: RequestBuilder, worker: Worker) -> None:
        self.info: ModelInfo = info
        self.tokenizer: Tokenizer = requests.prompts.tokenizer
        self.backend: str = worker.engine.backend.description
        self._requests = requests
        self._prompts = requests.prompts
        self._worker = worker
        self._close_worker = weakref.finalize(self, worker.close)

    def stream(
        self, prompt: Prompt, options: Options | None = None, **keywords: Unpack[OptionKeywords]
    ) -> Stream:
        """Start a reply, and return the `Stream` of its chunks.

        Inside an event loop, images and very long text are encoded on another thread. An error
        that only their encoding can show is then raised when the stream is read.
        """
        options = self._requests.options(options, keywords)
        self._worker.check_open()
        snapshot = self._prompts.snapshot_if_slow(prompt, options) if _in_event_loop() else None
        channel, stream = self._new_stream(options)
        if snapshot is None:
            self._worker.submit(self._requests.jobs(prompt, options, channel))
        else:
            arguments = (*snapshot, channel)
            threading.Thread(target=self._start_late, args=arguments, name="exlkit prompt").start()
        return stream

    def generate(
        self, prompt: Prompt, options: Options | None = None, **keywords: Unpack[OptionKeywords]
    ) -> Result:
        """Return the whole reply to a prompt. In a coroutine, use `await model.stream(...)`."""
        return self.stream(prompt, options, **keywords).result

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        options: Options | Iterable[Options] | None = None,
        **keywords: Unpack[OptionKeywords],
    ) -> list[Result]:
        """Run prompts in batches, and return their results in the same order.

        `options` is one `Options` for all the prompts, or a list with one for each. The keywords
        apply to all. Nothing runs unless every prompt is valid.
        """
        prompts = _as_list(prompts, "prompts", "a list of prompts")
        if options is None or isinstance(options, Options):
            options_list = [self._requests.options(options, keywords)] * len(prompts)
        else:
            options_list = self._options_for_each(len(prompts), options, keywords)

        jobs = []
        streams = []
        for index, (prompt, prompt_options) in enumerate(zip(prompts, options_list, strict=True)):
            channel, stream = self._new_stream(prompt_options)
            channel.run_to_end()  # nobody reads the chunks
            with error_context(f"prompts[{index}]"):
                jobs += self._requests.jobs(prompt, prompt_options, channel)
            streams.append(stream)
        try:
            self._worker.submit(jobs)
            return [stream.result for stream in streams]
        finally:
            for stream in streams:
                stream.cancel()

    def logits(
        self, token_ids: Sequence[int], last: int | None = None, *, adapter: str | None = None
    ) -> NDArray[np.float32]:
        """Return the model's logits for a sequence, with one row for each token.

        Row i scores the token after position i. With `last=n` only the last n rows are returned,
        and whatever the prefix cache holds of the rest is not computed again. So a decoding loop
        can pass its whole sequence at every step, and pay only for what is new.
        """
        tokens = self._prompts.checked_ids(token_ids, "token_ids")
        self._prompts.check_length(len(tokens), reply_tokens=0)
        rows = len(tokens)
        if last is not None:
            with errors_as(RequestError):
                rows = integer(0, len(tokens)).check("last", last)
        job = LogitsJob(tokens, rows, self.info.vocab_size, self._requests.checked_adapter(adapter))
        self._run([job])
        return job.logits

    def score(
        self,
        prompt: Prompt,
        continuations: Iterable[str | Sequence[int]],
        *,
        logprobs: int = 0,
        adapter: str | None = None,
    ) -> list[list[TokenLogprob]]:
        """Return the log-probability of each token of each continuation of a prompt.

        The prompt is computed once, and the continuations in batches. Text is tokenised together
        with the prompt, so a token that spans the join counts as the continuation's first. Token
        ids are taken as they are. `logprobs` is how many alternatives to give at each position.
        """
        options = self._requests.options(None, {"logprobs": logprobs, "adapter": adapter})
        continuations = _as_list(
            continuations, "continuations", "a list of strings, or of lists of token ids"
        )
        prefill, jobs = scoring_jobs(self._prompts, prompt, continuations, options)
        if prefill is not None:
            self._run([prefill])
        self._run([job for job in jobs if job is not None])
        return [[] if job is None else job.logprobs for job in jobs]

    def encode(
        self, prompt: Prompt, options: Options | None = None, **keywords: Unpack[OptionKeywords]
    ) -> list[int]:
        """Return the token ids that `stream` would compute for a prompt and these options.

        The ids need not fit the context, so this can count the tokens of a chat that is too long.
        """
        return self._requests.prompt_ids(prompt, self._requests.options(options, keywords))

    def fit(
        self,
        messages: Sequence[MessageT],
        options: Options | None = None,
        *,
        reply_tokens: int | None = None,
        **keywords: Unpack[OptionKeywords],
    ) -> list[MessageT]:
        """Return a chat less its oldest turns, so that `reply_tokens` more fit the context.

        System messages are kept, and a tool call is never parted from its result. `reply_tokens`
        defaults to `max_tokens`, or without that to a quarter of the context. Pass the options that
        the reply will have, since some of them, such as `tools`, lengthen the prompt.

        Raises `PromptTooLongError` if the last turn alone does not fit.
        """
        options = self._requests.options(options, keywords)
        if not is_chat(messages):
            raise RequestError(
                f"messages is {short_repr(messages)}, and should be a list of messages."
            )
        name = "reply_tokens"
        if reply_tokens is None and options.max_tokens is not None:
            name = "max_tokens"
            reply_tokens = options.max_tokens
        elif reply_tokens is None:
            reply_tokens = self.info.context // 4
        with errors_as(RequestError):
            room = integer(0, self.info.context - 1).check(name, reply_tokens)

        def check_fits(candidate: list[MessageT]) -> None:
            self._prompts.check_length(len(self._prompts.encode(candidate, options).tokens), room)

        return fit_messages(messages, check_fits)

    @property
    def status(self) -> Status:
        """The running and waiting requests, the free cache, and whether the engine is healthy."""
        return self._worker.status()

    def close(self) -> None:
        """Cancel every request and free the weights. Calling it again does nothing."""
        self._close_worker()
        if self._prompts.images is not None:
            self._prompts.images.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _new_stream(self, options: Options) -> tuple[Channel, Stream]:
        channel = Channel(options.read_ahead, self._worker.wake)
        return channel, Stream(channel, self._worker, self)

    def _start_late(self, prompt: Prompt, options: Options, channel: Channel) -> None:
        """Encode and submit a request whose stream has been returned already."""
        try:
            self._worker.submit(self._requests.jobs(prompt, options, channel))
        except Exception as error:
            channel.put(error)

    def _options_for_each(
        self, count: int, options: object, keywords: Mapping[str, Any]
    ) -> list[Options]:
        bases = _as_list(options, "options", "an exlkit.Options, or a list of them")
        if len(bases) != count:
            raise RequestError(
                f"There are {count} prompts and {len(bases)} options. Give one for each prompt."
            )
        options_list = []
        for index, base in enumerate(bases):
            with error_context(f"options[{index}]"):
                options_list.append(self._requests.options(base, keywords))
        return options_list

    def _run(self, jobs: Sequence[PrefillJob]) -> None:
        """Run jobs to their end. If one fails, or the caller is interrupted, cancel the rest."""
        try:
            self._worker.submit(jobs)
            for job in jobs:
                job.wait()
        finally:
            for job in jobs:
                job.cancel()


def _as_list(items: object, name: str, expected: str) -> list[Any]:
    """Return an argument's items. A string or a dict is iterable too, but is surely a mistake."""
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise RequestError(f"{name} is {short_repr(items)}, and should be {expected}.")
    return list(items)


def _in_event_loop() -> bool:
    """Return whether the calling thread is running an asyncio event loop."""
    if "asyncio" not in sys.modules:
        return False
    try:
        sys.modules["asyncio"].get_running_loop()
    except RuntimeError:
        return False
    return True
