"""Carries one reply from the engine's thread to a reader, sync or async."""

import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress

from exlkit.generation.generation_job import Event
from exlkit.generation.jobs import Job
from exlkit.generation.results import Chunk, Result


class Channel:
    """Unbounded, so that the engine never waits for a reader."""

    def __init__(self) -> None:
        self._chunks: deque[Chunk] = deque()
        self._outcome: Result | Exception | None = None
        self._changed = threading.Condition(threading.Lock())
        self._ended = threading.Event()
        self._wakers: list[Callable[[], object]] = []

    def put(self, event: Event) -> None:
        with self._changed:
            if isinstance(event, Chunk):
                self._chunks.append(event)
            else:
                self._outcome = event
                self._ended.set()
            self._changed.notify_all()
            wakers, self._wakers = self._wakers, []
        for wake in wakers:
            with suppress(RuntimeError):  # the reader's event loop has closed
                wake()

    def take(self) -> Chunk | None:
        """The next chunk, or None after the last."""
        with self._changed:
            self._changed.wait_for(self._is_ready)
            if self._chunks:
                return self._chunks.popleft()
        self.result()
        return None

    async def take_async(self) -> Chunk | None:
        import asyncio

        loop = asyncio.get_running_loop()
        ready = asyncio.Event()
        with self._changed:
            if self._is_ready():
                loop.call_soon(ready.set)  # other tasks get a turn even when the engine is ahead
            else:
                self._wakers.append(lambda: loop.call_soon_threadsafe(ready.set))
        await ready.wait()
        return self.take() if self._is_ready() else await self.take_async()

    def result(self) -> Result:
        self._ended.wait()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        assert self._outcome is not None
        return self._outcome

    def _is_ready(self) -> bool:
        return bool(self._chunks) or self._outcome is not None


class Stream:
    """The chunks of one reply, for `for` or `async for`.

    Leaving the loop early, or dropping the stream, cancels it.
    """

    def __init__(self, job: Job, channel: Channel, model: object) -> None:
        self._job, self._channel = job, channel
        self._model = model  # which would close if nothing held it

    def cancel(self) -> None:
        """Ends the reply within one step. Safe from any thread, and after the end."""
        self._job.cancelled = True

    @property
    def result(self) -> Result:
        """The whole reply. Waits for the stream to end, if it has not."""
        try:
            return self._channel.result()
        except BaseException:
            self.cancel()
            raise

    def __iter__(self) -> Iterator[Chunk]:
        return _Loop(self)

    def __aiter__(self) -> AsyncIterator[Chunk]:
        return _Loop(self)

    def __next__(self) -> Chunk:
        if (chunk := self._channel.take()) is None:
            raise StopIteration
        return chunk

    async def __anext__(self) -> Chunk:
        try:
            chunk = await self._channel.take_async()
        except BaseException:
            self.cancel()
            raise
        if chunk is None:
            raise StopAsyncIteration
        return chunk

    def __del__(self) -> None:
        self.cancel()


class _Loop:
    """Lives as long as one loop over a stream.

    It is no generator, because asyncio finalises those only some time after a `break`.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __iter__(self) -> "_Loop":
        return self

    def __aiter__(self) -> "_Loop":
        return self

    def __next__(self) -> Chunk:
        try:
            return next(self._stream)
        except BaseException:  # the traceback would keep this object, and so the job, alive
            self._stream.cancel()
            raise

    async def __anext__(self) -> Chunk:
        return await anext(self._stream)

    def __del__(self) -> None:
        self._stream.cancel()
