"""The reader's end of one reply, sync or async."""

from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any, Self

from exlkit.generation.channel import Channel
from exlkit.generation.results import Chunk, Result
from exlkit.generation.worker import Worker
from exlkit.util.progress import Progress


class Stream:
    """One reply as it is generated, from `Model.stream`.

    `for` and `async for` give its `Chunk`s. `stream.result` and `await stream` give its `Result`.
    All of them raise the error that ended the reply, if one did. Leaving a loop early, leaving a
    `with` block, or dropping the stream cancels the reply.
    """

    def __init__(self, channel: Channel, worker: Worker, model: object) -> None:
        self._channel = channel
        self._worker = worker
        self._model = model  # which would close if nothing held it

    def cancel(self) -> None:
        """End the reply within one engine step. It is safe from any thread, and after the end."""
        self._channel.cancel()

    @property
    def progress(self) -> Progress:
        """How many of the prompt's tokens are in the cache so far.

        The stage is "encoding" until the prompt's length is known, then "queued", then "prompt",
        and "reply" once the whole prompt has been computed.
        """
        return self._channel.progress

    def wait(self, timeout: float | None = None) -> bool:
        """Wait up to `timeout` seconds for the next chunk or the end, and return whether it came.

        After True, `next(stream)` does not block. A timeout of 0 only asks.
        """
        if timeout is not None:
            timeout = max(timeout, 0)
        self._wait_for(self._channel.can_take, timeout)
        return self._channel.can_take()

    @property
    def result(self) -> Result:
        """The whole reply. This blocks until it has ended, so in a coroutine use `await stream`."""
        self._channel.run_to_end()
        try:
            self._wait_for(self._channel.has_ended)
        except BaseException:
            self.cancel()
            raise
        return self._channel.result()

    def __await__(self) -> Generator[Any, None, Result]:
        return self._result_async().__await__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()

    def __iter__(self) -> Iterator[Chunk]:
        return _CancellingIterator(self)

    def __aiter__(self) -> AsyncIterator[Chunk]:
        return _CancellingIterator(self)

    def __next__(self) -> Chunk:
        while True:
            self._wait_for(self._channel.can_take)
            chunk = self._take(StopIteration)
            if chunk is not None:
                return chunk

    async def __anext__(self) -> Chunk:
        while True:
            await self._wait_for_async(self._channel.can_take)
            chunk = self._take(StopAsyncIteration)
            if chunk is not None:
                return chunk

    def __del__(self) -> None:
        self.cancel()

    def _take(self, end_of_loop: type[Exception]) -> Chunk | None:
        """Return the next chunk, or None if another reader was first. Raise after the last."""
        has_ended = self._channel.has_ended()  # asked first, since chunks may come until it has
        chunk = self._channel.take()
        if chunk is None and has_ended:
            self._channel.result()
            raise end_of_loop
        return chunk

    def _wait_for(self, condition: Callable[[], bool], timeout: float | None = None) -> None:
        if not condition():
            self._worker.check_can_wait()
            self._channel.wait(condition, timeout)

    async def _wait_for_async(self, condition: Callable[[], bool]) -> None:
        import asyncio

        try:
            if condition():
                await asyncio.sleep(0)  # other tasks get a turn even when the engine is ahead
            else:
                self._worker.check_can_wait()
                await self._channel.wait_async(condition)
        except BaseException:
            self.cancel()
            raise

    async def _result_async(self) -> Result:
        self._channel.run_to_end()
        await self._wait_for_async(self._channel.has_ended)
        return self._channel.result()


class _CancellingIterator:
    """Lives as long as one loop over a stream, and cancels the stream when that loop is left.

    It is no generator, because asyncio finalises those only some time after a `break`.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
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
