"""Admits completion requests, starts their streams on the model, and ends them at shutdown."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Send

from exlkit.generation.options import CONSTRAINTS, Options
from exlkit.model import Model
from exlkit.server.body import Json
from exlkit.server.choices import Choice
from exlkit.server.errors import HttpError, shutting_down
from exlkit.server.requests import CompletionRequest
from exlkit.server.responses import CompletionResponse


class Service:
    """Serves one model under `name`.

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
    ) -> None:
        self.model = model
        self.name = name
        self.system = system
        self.is_stopping = False
        self._defaults = defaults
        self._max_queue = max_queue
        # The requests that hold places in the queue, with the choices that have started.
        self._admitted: dict[CompletionRequest, list[Choice]] = {}

    @property
    def open_sequences(self) -> int:
        return sum(request.choice_count for request in self._admitted)

    def stop(self) -> None:
        """End every open request with an error, and refuse new ones."""
        self.is_stopping = True
        for choices in list(self._admitted.values()):
            for choice in choices:
                choice.stream.cancel()

    async def complete(self, request: CompletionRequest, receive: Receive, send: Send) -> None:
        """Generate a request's choices and send them. An error before the first byte is raised."""
        choices = self._admit(request)
        release = partial(self._release, request)
        try:
            # Encoding a long prompt or compiling a grammar must not hold up other streams.
            await run_in_threadpool(self._start_choices, request, choices)
            if self.is_stopping:
                raise shutting_down()
            await CompletionResponse(request, choices, self.name, release).send(receive, send)
        finally:
            release()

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

    def _start_choices(self, request: CompletionRequest, choices: list[Choice]) -> None:
        """Add each choice to the list as it starts, so that an error leaves none running unseen."""
        options = self._with_defaults(request.options)
        tokenizer = self.model.tokenizer
        seed = Options(seed=options.get("seed")).seed
        for prompt in request.prompts:
            echo = ""
            if request.echo:
                echo = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
            for number in range(request.n):
                stream = self.model.stream(prompt, **options | {"seed": _seed_for(seed, number)})
                choices.append(Choice(len(choices), stream, request, tokenizer, echo))

    def _with_defaults(self, options: Json) -> Json:
        defaults = dict(self._defaults)
        if any(name in options for name in CONSTRAINTS):
            for name in CONSTRAINTS:
                defaults.pop(name, None)
        return defaults | options


def _seed_for(seed: int | None, choice_number: int) -> int | None:
    """Return the seed of one of a prompt's choices, so that they differ and are repeatable."""
    if seed is None or choice_number == 0:
        return seed
    return (seed + choice_number) % 2**64
