"""exllamav2's dynamic generator for asyncio."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from exlkit.compat.dynamic import POLL_SECONDS, JobQueue
from exlkit.compat.dynamic_job import DynamicJob, JobResult, JobRun
from exlkit.generation.results import Chunk
from exlkit.model import Model
from exlkit.util.errors import RequestError


class DynamicGeneratorAsync(JobQueue):
    """`ExLlamaV2DynamicGeneratorAsync`. It takes the arguments of `DynamicGenerator`.

    Unlike exllamav2's, it never blocks the event loop with a forward pass, and a job's error
    reaches that job alone.
    """

    def __init__(
        self, model: Model, *, max_batch_size: int | None = None, **unsupported: Any
    ) -> None:
        super().__init__(model, max_batch_size=max_batch_size, **unsupported)
        self._async_jobs: dict[DynamicJob, DynamicJobAsync] = {}
        self._tasks: dict[DynamicJob, asyncio.Task[None]] = {}
        self._is_closed = False

    def enqueue(self, job: "DynamicJobAsync") -> None:
        """Queue a job. A `DynamicJobAsync` calls this itself as it is made."""
        if self._is_closed:
            raise RequestError("This generator is closed. Make another.")
        asyncio.get_running_loop()  # raises outside one, before anything has been queued
        self._add(job.job)
        self._async_jobs[job.job] = job
        self._start_jobs()

    async def cancel(self, job: "DynamicJobAsync") -> None:
        """End a job, and any loop over it. A job that has ended is ignored."""
        job.cancelled = True
        self._end(job.job, None)

    async def close(self) -> None:
        """Cancel every job. The model stays loaded."""
        self._is_closed = True
        tasks = list(self._tasks.values())
        for job in list(self._async_jobs.values()):
            await self.cancel(job)
        await asyncio.gather(*tasks, return_exceptions=True)

    def _start_jobs(self) -> None:
        while not self._is_closed and (run := self._next_to_start()) is not None:
            async_job = self._async_jobs[run.job]
            try:
                async_job._results.put_nowait(run.start(self._adapter))
            except Exception as error:
                self._async_jobs.pop(run.job)._results.put_nowait(error)
            else:
                self._active[run.job] = run
                self._tasks[run.job] = asyncio.create_task(self._forward(run, async_job._results))

    def _end(self, job: DynamicJob, last: JobResult | Exception | None) -> None:
        """Hand a job the last thing that it gets, and give its place to the next."""
        if job not in self._async_jobs:
            return
        self._async_jobs.pop(job)._results.put_nowait(last)
        self._remove(job)
        task = self._tasks.pop(job, None)
        if task is not None and task is not asyncio.current_task():
            task.cancel()
        self._start_jobs()

    async def _forward(self, run: JobRun, results: "_ResultQueue") -> None:
        """Put a job's results into its queue as they come, whether or not anyone reads them."""
        try:
            chunk = await _first_chunk(run, results)
            result = run.streaming_result(chunk)
            while not result["eos"]:
                results.put_nowait(result)
                result = run.streaming_result(await anext(run.stream, None))
            run.add_summary(result, (await run.stream).metrics)
        except Exception as error:
            self._end(run.job, error)
        else:
            self._end(run.job, result)


# None marks the end of a job that was cancelled.
_ResultQueue = asyncio.Queue[JobResult | Exception | None]


async def _first_chunk(run: JobRun, results: _ResultQueue) -> Chunk | None:
    """Wait for a job's first chunk, and report its progress through the prompt meanwhile."""
    while True:
        has_chunk = run.stream.wait(0)
        for result in run.prefill_results():
            results.put_nowait(result)
        if has_chunk:
            return next(run.stream, None)
        await asyncio.sleep(POLL_SECONDS)


class DynamicJobAsync:
    """`ExLlamaV2DynamicJobAsync`. It takes the generator and then the arguments of `DynamicJob`.

    It is queued as it is made, and `async for` gives its results.
    """

    def __init__(self, generator: DynamicGeneratorAsync, *arguments: Any, **keywords: Any) -> None:
        self.generator = generator
        self.job = DynamicJob(*arguments, **keywords)
        self.cancelled = False
        self._has_ended = False
        self._results: _ResultQueue = asyncio.Queue()
        generator.enqueue(self)

    async def __aiter__(self) -> AsyncIterator[JobResult]:
        while not self.cancelled and not self._has_ended:
            result = await self._results.get()
            self._has_ended = not isinstance(result, dict) or result["eos"]
            if isinstance(result, Exception):
                raise result
            if result is not None:
                yield result

    async def cancel(self) -> None:
        """End the job. It gives no more results."""
        await self.generator.cancel(self)
