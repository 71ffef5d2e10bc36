"""The public face: load a model, and generate from it."""

import logging
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from exlkit.generation.drafts import DraftProposer, ModelProposer, NgramProposer
from exlkit.generation.engine import Engine
from exlkit.generation.generation_job import GenerationJob
from exlkit.generation.jobs import LogitsJob
from exlkit.generation.options import Options
from exlkit.generation.requests import Prompt, RequestBuilder
from exlkit.generation.results import Result
from exlkit.generation.status import Status
from exlkit.generation.stream import Channel, Stream
from exlkit.generation.worker import Worker
from exlkit.loading.backend_choice import start_backend, start_draft_backend
from exlkit.loading.info import ModelInfo
from exlkit.loading.opening import ModelName, open_model
from exlkit.loading.settings import LoadKeywords, Settings
from exlkit.text.tokenizer import Tokenizer
from exlkit.util.errors import ExlkitError, error_context, short_repr
from exlkit.util.keywords import from_keywords
from exlkit.vision.encoder import ImageEncoder

_log = logging.getLogger(__name__)


def load(model: ModelName = None, **settings: Unpack[LoadKeywords]) -> "Model":
    """Loads a folder, a hub name with an optional @revision, or with no name the starter model.

    The keywords are listed in docs/python.md. An unknown one raises.
    """
    chosen = from_keywords(Settings, settings)
    opened = open_model(model, chosen)
    checkpoint, chat = opened.checkpoint, opened.chat
    for warning in opened.info.warnings:
        _log.warning("%s", warning)
    backend, info = start_backend(opened)
    _log.info(
        "%s, %s at %.2f bits a weight, on %s",
        *(info.architecture, info.format, info.bits_per_weight, backend.description),
    )
    _log.info("Context %d tokens; RoPE with %s", info.context, info.rope)
    try:
        draft = None if opened.draft is None else start_draft_backend(opened.draft, info)
    except BaseException:
        backend.close()
        raise
    new_proposer: Callable[[], DraftProposer] | None = NgramProposer if chosen.ngram_draft else None
    if draft is not None:
        new_proposer = partial(ModelProposer, Engine(draft), info.vocab_size)
    images = None
    if vision := checkpoint.vision:
        images = ImageEncoder(checkpoint, vision, info.context, chosen.image_options or {})
    requests = RequestBuilder(
        checkpoint.tokens,
        chat,
        vocab_size=info.vocab_size,
        context=info.context,
        eos_ids=info.eos_token_ids,
        chat_eos_ids=info.chat_eos_token_ids,
        defaults=info.sampling_defaults,
        new_proposer=new_proposer,
        images=images,
    )
    return Model(info, requests, Worker(Engine(backend, chosen.reuse_prefix), draft))


class Model:
    """A loaded model, made by `load`. Any number of threads and tasks may use it at once."""

    def __init__(self, info: ModelInfo, requests: RequestBuilder, worker: Worker) -> None:
        self.info = info
        self.tokenizer = Tokenizer(requests.table)
        self.backend = worker.engine.backend.description
        self._requests, self._worker = requests, worker
        self._close = weakref.finalize(self, worker.close)

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Starts a reply to raw text, token ids or chat messages. The keywords are `Options`."""
        job, stream = self._prepare(prompt, self._requests.options(options))
        self._worker.submit([job])
        return stream

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        return self.stream(prompt, **options).result

    def generate_many(self, prompts: Iterable[Prompt], **options: Any) -> list[Result]:
        """Runs the prompts batched, and gives their results in the same order."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise ExlkitError(f"prompts is {short_repr(prompts)}, and should be a list of prompts.")
        chosen, prepared = self._requests.options(options), []
        for index, prompt in enumerate(prompts):
            with error_context(f"prompts[{index}]"):
                prepared.append(self._prepare(prompt, chosen))
        try:
            self._worker.submit([job for job, _ in prepared])
            return [stream.result for _, stream in prepared]
        finally:
            for _, stream in prepared:
                stream.cancel()

    def encode(self, prompt: Prompt, **options: Any) -> list[int]:
        """Return the token ids that `stream` would compute for a prompt and these options.

        The ids need not fit the context, so this can count the tokens of a chat that is too long.
        """
        return self._requests.prompt_ids(prompt, self._requests.options(options))

    @property
    def status(self) -> Status:
        """The running and waiting requests, the free cache, and whether the engine is healthy."""
        return self._worker.status()

    def logits(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """[len(token_ids), vocab_size]: row i scores the token after position i."""
        tokens = self._requests.checked_ids(token_ids, "token_ids")
        self._requests.check_length(tokens, room=0)
        job = LogitsJob(tokens, self.info.vocab_size)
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
        if self._requests.images:
            self._requests.images.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(self, prompt: Prompt, options: Options) -> tuple[GenerationJob, Stream]:
        channel = Channel()
        job = self._requests.job(prompt, options, channel.put)
        return job, Stream(job, channel, self)
