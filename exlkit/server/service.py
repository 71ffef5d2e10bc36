"""Admits completion requests, starts their streams on the model, and ends them at shutdown."""

import asyncio
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Send

from exlkit.generation.options import CONSTRAINTS, Options
from exlkit.generation.stream import Stream
from exlkit.model import Model
from exlkit.server.body import Json
from exlkit.server.choices import Choice, Echo
from exlkit.server.errors import HttpError, shutting_down
from exlkit.server.fields import FieldFilter
from exlkit.server.metrics import ServerMetrics
from exlkit.server.requests import CompletionRequest
from exlkit.server.responses import CompletionResponse
from exlkit.util.errors import RequestError, short_repr

# The most alternatives that the scored prompts of one request may have, at about 100 bytes each.
MAX_PROMPT_LOGPROBS = 10_000_000
# A default for one of these applies only to chats, since a raw prompt refuses them.
_CHAT_OPTIONS = ("chat_template_kwargs", "continue_final_message", "tool_choice", "tools")


class Service:
    """Serves one model under `name`, and each of its adapters under the adapter's own.

    `defaults` are options for requests that do not give their own. `max_queue` is the most
    sequences that may be running or waiting. `system` opens each chat that has no system message.
    """

    def __init__(
        self,
        model: Model,
        name: str,
        *,
        defaults: Mapping[str, Any],
        max_queue: int,
        system: str | None = None,
        ignores_unknown_fields: bool = False,
    ) -> None:
        self.model = model
        self.name = name
        self.system = system
        self.field_filter = FieldFilter(ignores_unknown_fields)
        self.metrics = ServerMetrics(name)
        self.is_stopping = False
        # Without a `tool_choice`, the calls of some templates would be left in the text.
        self._chat_defaults: Json = {"tool_choice": "auto"} | _without(defaults, ["suffix"])
        self._text_defaults = _without(defaults, _CHAT_OPTIONS)
        model.encode([0], **self._text_defaults)  # a default that is wrong for the model fails now
        self._max_queue = max_queue
        # The requests that hold places in the queue, with the choices that have started.
        self._admitted: dict[CompletionRequest, list[Choice]] = {}
        # The event loop itself keeps only weak references to tasks.
        self._recordings: set[asyncio.Task[None]] = set()

    @property
    def open_sequences(self) -> int:
        return sum(request.choice_count for request in self._admitted)

    def stop(self) -> None:
        """End every open request with an error, and refuse new ones."""
        self.is_stopping = True
        for choices in list(self._admitted.values()):
            for choice in choices:
                choice.stream.cancel()

    def unknown_model(self, name: object) -> HttpError:
        """Return the error for a name under which nothing is served."""
        names = ", ".join([self.name, *self.model.info.adapters])
        message = f"There is no model named {short_repr(name)}. Choose from: {names}."
        return HttpError(404, message, "model_not_found")

    async def complete(self, request: CompletionRequest, receive: Receive, send: Send) -> None:
        """Generate a request's choices and send them. An error before the first byte is raised."""
        keywords = self.keywords_for(request)
        choices = self._admit(request)
        release = partial(self._release, request)
        disconnect = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            # Checking options, encoding a prompt and compiling a grammar can each take long, and
            # must not hold up other streams.
            options = await run_in_threadpool(lambda: Options(**keywords))
            for prompt in request.prompts:
                await run_in_threadpool(self._start_choices, request, prompt, options, choices)
                if disconnect.done():
                    return
                if self.is_stopping:
                    raise shutting_down()
            response = CompletionResponse(request, choices, options.adapter or self.name, release)
            await response.send(send, disconnect)
        finally:
            disconnect.cancel()
            release()

    def keywords_for(self, request: CompletionRequest) -> Json:
        """Return a request's options over the server's defaults."""
        defaults = self._chat_defaults if request.is_chat else self._text_defaults
        if any(name in request.options for name in CONSTRAINTS):
            defaults = _without(defaults, CONSTRAINTS)
        keywords = defaults | request.options
        default_variables = defaults.get("chat_template_kwargs")
        if default_variables and isinstance(keywords["chat_template_kwargs"], dict):
            keywords["chat_template_kwargs"] = default_variables | keywords["chat_template_kwargs"]
        if (adapter := self._adapter_named(request.model)) is not None:
            if request.options.get("adapter", adapter) != adapter:
                raise RequestError("model and adapter name different adapters. Send only one.")
            keywords["adapter"] = adapter
        return keywords

    def _adapter_named(self, model_name: Any) -> str | None:
        """Return the adapter that a request's `model` names, or None if it means the model."""
        adapters = self.model.info.adapters
        if model_name in adapters:
            return str(model_name)
        # Any name will do while there is nothing to choose. An adapter loaded without a name is
        # called "default", and serves every request.
        if model_name in (None, self.name) or adapters in ([], ["default"]):
            return None
        raise self.unknown_model(model_name)

    def _admit(self, request: CompletionRequest) -> list[Choice]:
        """Take places in the queue for a request, and return the list for its choices."""
        count = request.choice_count
        limit = self._max_queue
        if count > limit:
            raise HttpError(400, f"The request asks for {count} choices, and the limit is {limit}.")
        if self.open_sequences + count > limit:
            raise HttpError(429, f"The queue is full, at {limit} sequences. Try again shortly.")
        self._admitted[request] = []
        return self._admitted[request]

    def _release(self, request: CompletionRequest) -> None:
        """Give up a request's places, and cancel what is left of it. It may be called twice."""
        for choice in self._admitted.pop(request, []):
            choice.stream.cancel()
            recording = asyncio.create_task(self._record(choice.stream))
            self._recordings.add(recording)
            recording.add_done_callback(self._recordings.discard)

    async def _record(self, stream: Stream) -> None:
        try:
            result = await stream
        except Exception:  # the response has reported it
            self.metrics.record_error()
        else:
            self.metrics.record(result)

    def _start_choices(
        self, request: CompletionRequest, prompt: Any, options: Options, choices: list[Choice]
    ) -> None:
        """Start the choices of one prompt.

        Each joins the list as it starts, so that an error leaves none running unseen.
        """
        echo = self._echo(prompt, options, len(request.prompts)) if request.echo else None
        healed = self._healed_tokens(prompt, options)
        tokenizer = self.model.tokenizer
        for number in range(request.n):
            stream = self.model.stream(prompt, options, seed=_seed_for(options.seed, number))
            choices.append(Choice(len(choices), stream, request, tokenizer, echo, healed))

    def _healed_tokens(self, prompt: Any, options: Options) -> list[int]:
        """Return the end of a prompt that token healing writes again, if logprobs will show it."""
        if not options.token_healing or options.logprobs is None:
            return []
        whole = self.model.encode(prompt, options, token_healing=False)
        return whole[len(self.model.encode(prompt, options)) :]

    def _echo(self, prompt: str | list[int], options: Options, prompt_count: int) -> Echo:
        """Return a prompt's text, and its tokens' log-probabilities if they were asked for."""
        tokens = self.model.encode(prompt)
        is_scored = options.logprobs is not None
        if isinstance(prompt, str):
            text = prompt
        else:
            text = self.model.tokenizer.decode(tokens, decode_special_tokens=is_scored)
        if options.logprobs is None or not tokens:
            return Echo(text)
        if prompt_count * len(tokens) * options.logprobs > MAX_PROMPT_LOGPROBS:
            raise RequestError(
                f"To score {prompt_count} prompts of up to {len(tokens)} tokens, with logprobs at "
                f"{options.logprobs}, is over the limit of {MAX_PROMPT_LOGPROBS:,} alternatives. "
                "Send fewer prompts, or lower logprobs."
            )
        if len(tokens) == 1:
            return Echo(text, tokens[0])
        (logprobs,) = self.model.score(
            tokens[:1], [tokens[1:]], logprobs=options.logprobs, adapter=options.adapter
        )
        return Echo(text, tokens[0], logprobs)


def _without(options: Mapping[str, Any], names: Collection[str]) -> Json:
    return {name: value for name, value in options.items() if name not in names}


def _seed_for(seed: int | None, choice_number: int) -> int | None:
    """Return the seed of one of a prompt's choices, so that they differ and are repeatable."""
    if seed is None or choice_number == 0:
        return seed
    return (seed + choice_number) % 2**64


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
