"""What exlkit's own front ends and benchmarks need from a Model, beyond its public face."""

from collections.abc import Iterator, Mapping
from queue import SimpleQueue
from typing import Any

from exlkit.backends.protocol import Backend
from exlkit.generation.generation_job import PAUSED, Event
from exlkit.generation.requests import Prompt, RequestBuilder
from exlkit.generation.results import Chunk
from exlkit.generation.worker import Worker
from exlkit.model import Model


def worker_of(model: Model) -> Worker:
    return model._worker


def backend_of(model: Model) -> Backend:
    return model._worker.engine.backend


def requests_of(model: Model) -> RequestBuilder:
    return model._requests


def paced_chunks(model: Model, prompt: Prompt, options: Mapping[str, Any]) -> Iterator[Chunk]:
    """For readers that may stop without saying so: the engine stays at most a few tokens ahead.

    Returns when the first chunk is ready. Dropping the iterator cancels the request.
    """
    events: SimpleQueue[Event] = SimpleQueue()
    requests = requests_of(model)
    job = requests.job(prompt, requests.options(options), events.put)
    job.pause_every = 32

    def chunks() -> Iterator[Chunk]:
        try:
            worker_of(model).submit([job])
            event = events.get()
            if not isinstance(event, Exception):
                yield PAUSED  # taken below, so that the generator has started
            while isinstance(event, Chunk):
                if event is PAUSED:
                    worker_of(model).submit([job])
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
