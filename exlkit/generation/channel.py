"""Carries one reply from the engine's thread to its reader."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from exlkit.generation.results import Chunk, Result
from exlkit.util.progress import Progress

Event = Chunk | Result | Exception


class Channel:
    """A queue of chunks that ends with one outcome, a `Result` or an exception.

    Putting never blocks, so the engine never waits for a reader. With `read_ahead`, the job pauses
    once that many chunks are unread, and `wake_engine` is called when it may go on.
    """

    def __init__(
        self, read_ahead: int | None = None, wake_engine: Callable[[], None] = lambda: None
    ) -> None:
        self.progress = Progress("encoding", 0, 0)
        self.is_cancelled = False
        self._read_ahead = read_ahead
        self._wake_engine = wake_engine
        self._chunks: deque[Chunk] = deque()
        self._outcome: Result | Exception | None = None
        self._lock = threading.Lock()
        # Each waiting reader's way to be woken, and the condition that it waits for.
        self._waiters: dict[Callable[[], object], Callable[[], bool]] = {}

    # The engine's side

    @property
    def is_full(self) -> bool:
        read_ahead = self._read_ahead
        return read_ahead is not None and len(self._chunks) >= read_ahead

    @property
    def has_room(self) -> bool:
        """Whether a paused job should go on. It waits for half the room, to resume less often."""
        read_ahead = self._read_ahead
        return read_ahead is None or len(self._chunks) <= read_ahead // 2

    def put(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, Chunk):
                self._chunks.append(event)
            else:
                self._outcome = event
            ready = [wake for wake, condition in self._waiters.items() if condition()]
            for wake in ready:
                del self._waiters[wake]
        for wake in ready:
            wake()

    # The reader's side

    def has_ended(self) -> bool:
        return self._outcome is not None

    def can_take(self) -> bool:
        """Return whether there is a chunk to take, or there will be no more."""
        return bool(self._chunks) or self.has_ended()

    def take(self) -> Chunk | None:
        """Return the next chunk, or None if there is none at present."""
        try:
            chunk = self._chunks.popleft()
        except IndexError:
            return None
        if self._read_ahead is not None and self.has_room:
            self._wake_engine()
        return chunk

    def result(self) -> Result:
        """Return the result of a reply that has ended, or raise its error."""
        assert self._outcome is not None
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def cancel(self) -> None:
        """Ask the engine to end the job. This takes no lock, since finalisers call it."""
        self.is_cancelled = True
        self.run_to_end()

    def run_to_end(self) -> None:
        """Let the job go on however many chunks are unread."""
        if self._read_ahead is not None:
            self._read_ahead = None
            self._wake_engine()

    def wait(self, condition: Callable[[], bool], timeout: float | None = None) -> None:
        """Block until an event makes the condition true, or the timeout has passed."""
        signal = threading.Lock()
        signal.acquire()
        if self._add_waiter(signal.release, condition):
            try:
                signal.acquire(timeout=-1 if timeout is None else timeout)
            finally:
                self._remove_waiter(signal.release)

    async def wait_async(self, condition: Callable[[], bool]) -> None:
        """Wait as `wait` does, without blocking the event loop."""
        import asyncio  # which takes 20 ms, and which most programs never need

        loop = asyncio.get_running_loop()
        signal = asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the event loop has closed
                loop.call_soon_threadsafe(signal.set)

        if self._add_waiter(wake, condition):
            try:
                await signal.wait()
            finally:
                self._remove_waiter(wake)

    def _add_waiter(self, wake: Callable[[], object], condition: Callable[[], bool]) -> bool:
        """Register a reader, unless its condition holds already. Return whether it must wait."""
        with self._lock:
            if condition():
                return False
            self._waiters[wake] = condition
            return True

    def _remove_waiter(self, wake: Callable[[], object]) -> None:
        with self._lock:
            self._waiters.pop(wake, None)
