"""exllamav2's dynamic generator."""

import threading
import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from exlkit.compat.dynamic_job import DynamicJob, JobResult, JobRun, listed_stops
from exlkit.compat.filters import Filter
from exlkit.compat.settings import Settings
from exlkit.compat.tokenizer import Tokenizer
from exlkit.compat.unsupported import WarnsOfIgnoredAttributes, adapter_name, refuse_arguments
from exlkit.compat.vision import Embedding
from exlkit.loading.settings import DEFAULT_ADAPTER
from exlkit.model import Model
from exlkit.util.errors import RequestError, errors_as, short_repr
from exlkit.util.keywords import integer

# A text, or a pair of them for `cfg_scale`.
TextPrompt = str | tuple[str, str]

DEFAULT_BATCH_SIZE = 64
# While no job has a token ready, this is how often the others are looked at.
POLL_SECONDS = 0.01


class JobQueue(WarnsOfIgnoredAttributes):
    """What the sync and async generators share: the pending and active jobs, and the adapter."""

    _SETTABLE = frozenset(["model", "tokenizer", "max_batch_size"])

    def __init__(
        self, model: Model, *, max_batch_size: int | None = None, **unsupported: Any
    ) -> None:
        refuse_arguments(unsupported)
        self.model = model
        self.tokenizer = Tokenizer(model)
        self.max_batch_size = DEFAULT_BATCH_SIZE
        if max_batch_size is not None:
            with errors_as(RequestError):
                self.max_batch_size = integer(1).check("max_batch_size", max_batch_size)
        self._pending: dict[DynamicJob, JobRun] = {}
        self._active: dict[DynamicJob, JobRun] = {}
        self._next_serial = 0
        self._adapter: str | None = None

    @property
    def pending_jobs(self) -> list[DynamicJob]:
        """The jobs that have been enqueued and have not started."""
        return list(self._pending)

    @property
    def active_jobs(self) -> list[DynamicJob]:
        """The jobs that have started and have not given their last result."""
        return list(self._active)

    def num_pending_jobs(self) -> int:
        return len(self._pending)

    def num_active_jobs(self) -> int:
        return len(self._active)

    def num_remaining_jobs(self) -> int:
        return len(self._pending) + len(self._active)

    def warmup(self) -> None:
        """Run the model once, so that later timings leave out its first pass."""
        self.model.generate([0], max_tokens=2)

    def set_loras(self, loras: object) -> None:
        """Choose a loaded adapter by its name, or None, for the jobs that start from now on."""
        self._adapter = adapter_name(self.model, loras)
        if self._adapter is None and self.model.info.adapters == [DEFAULT_ADAPTER]:
            warnings.warn(
                "An adapter that was loaded without a name applies to every job. To switch it on "
                'and off, load it with lora={"NAME": PATH}.',
                stacklevel=2,
            )

    def _add(self, job: DynamicJob) -> int:
        """Check a job and queue it. Return its serial number."""
        if not isinstance(job, DynamicJob):
            raise RequestError(f"job is {short_repr(job)}, and should be a DynamicJob.")
        if job in self._pending or job in self._active:
            raise RequestError(f"{job} is in the queue already.")
        serial = self._next_serial
        self._pending[job] = JobRun(job, self.model, self.tokenizer, serial)
        self._next_serial += 1
        return serial

    def _next_to_start(self) -> JobRun | None:
        """Take the oldest pending job, if the batch has room for it."""
        if not self._pending or len(self._active) >= self.max_batch_size:
            return None
        return self._pending.pop(next(iter(self._pending)))

    def _remove(self, job: DynamicJob) -> None:
        self._pending.pop(job, None)
        run = self._active.pop(job, None)
        if run is not None:
            run.stream.cancel()


class DynamicGenerator(JobQueue):
    """`ExLlamaV2DynamicGenerator`, over a model from `exlkit.load`. It is for one thread.

    At most `max_batch_size` jobs are active at once. The cache, drafting and chunk sizes belong to
    `exlkit.load`, and their arguments raise `RequestError` here.
    """

    def __init__(
        self, model: Model, *, max_batch_size: int | None = None, **unsupported: Any
    ) -> None:
        super().__init__(model, max_batch_size=max_batch_size, **unsupported)
        # Kept here so that a job's error does not lose the others' results of that call.
        self._results: list[JobResult] = []

    def num_remaining_jobs(self) -> int:
        """Return how many jobs have not yet given their last result."""
        return super().num_remaining_jobs() + sum(result["eos"] for result in self._results)

    def enqueue(self, job: DynamicJob | list[DynamicJob]) -> Any:
        """Queue a job or a list of them, and return the serial number or a list of them."""
        if isinstance(job, list):
            return [self._add(item) for item in job]
        return self._add(job)

    def cancel(self, job: DynamicJob) -> None:
        """Drop a job, which gives no more results. A job that has ended is ignored."""
        self._remove(job)
        self._results = [result for result in self._results if result["job"] is not job]

    def clear_queue(self) -> None:
        """Drop every job."""
        for job in [*self._pending, *self._active]:
            self._remove(job)
        self._results = []

    def iterate(self) -> list[JobResult]:
        """Start jobs, wait until one has something to report, and return the results.

        Each is a dict with "job", "stage", "eos", "serial" and any "identifier". The stage is
        "started", "prefill" or "streaming", and docs/porting.md lists the other keys of each. A job
        gives at most one token in a call. If one fails, it is dropped and its error is raised.
        """
        while (run := self._next_to_start()) is not None:
            self._results.append(run.start(self._adapter))
            self._active[run.job] = run
        while self._active:
            for run in list(self._active.values()):
                self._collect(run)
            if self._results:
                break
            oldest = next(iter(self._active.values()))
            oldest.stream.wait(POLL_SECONDS)
        results = self._results
        self._results = []
        return results

    def generate(
        self,
        prompt: TextPrompt | list[str] | list[TextPrompt],
        max_new_tokens: int,
        min_new_tokens: int = 0,
        seed: int | None = None,
        gen_settings: Settings | list[Settings] | None = None,
        token_healing: bool = False,
        encode_special_tokens: bool = False,
        decode_special_tokens: bool = False,
        stop_conditions: Iterable[str | int] | None = None,
        add_bos: bool = False,
        abort_event: threading.Event | None = None,
        completion_only: bool = False,
        *,
        filters: list[Filter] | list[list[Filter] | None] | None = None,
        filter_prefer_eos: bool = False,
        return_last_results: bool = False,
        embeddings: list[Embedding] | list[list[Embedding] | None] | None = None,
        banned_strings: Sequence[str] | None = None,
        **unsupported: Any,
    ) -> Any:
        """Return a prompt with its completion, or a list of them for a list of prompts.

        `gen_settings` may be a list with one for each prompt, and prompt i gets `seed + i`. With
        `return_last_results`, the value is a pair that also has each job's last result. It is None
        if `abort_event` gets set. Jobs that were enqueued before keep their results for `iterate`.
        With `cfg_scale`, a prompt is a tuple of two texts.
        For a list of prompts, `filters` and `embeddings` have a list, or None, for each.
        """
        refuse_arguments(unsupported)
        prompts = prompt if isinstance(prompt, list) else [prompt]
        settings = gen_settings if isinstance(gen_settings, list) else [gen_settings] * len(prompts)
        if len(settings) != len(prompts):
            raise RequestError(
                f"There are {len(prompts)} prompts and {len(settings)} gen_settings. Give one for "
                "each prompt."
            )
        filter_lists = _for_each_prompt(prompt, "filters", filters)
        embedding_lists = _for_each_prompt(prompt, "embeddings", embeddings)
        stops = listed_stops(stop_conditions)
        sequences = [list(item) if isinstance(item, tuple) else [item] for item in prompts]
        encode = partial(
            self.tokenizer.encode, add_bos=add_bos, encode_special_tokens=encode_special_tokens
        )
        jobs = [
            DynamicJob(
                [encode(text, embeddings=embedding_lists[index]) for text in texts],
                max_new_tokens,
                min_new_tokens,
                gen_settings=settings[index],
                seed=None if seed is None else seed + index,
                stop_conditions=stops,
                decode_special_tokens=decode_special_tokens,
                filters=filter_lists[index],
                filter_prefer_eos=filter_prefer_eos,
                token_healing=token_healing,
                banned_strings=banned_strings,
                embeddings=embedding_lists[index],
            )
            for index, texts in enumerate(sequences)
        ]
        last_results = self._run_to_end(jobs, abort_event)
        if last_results is None:
            return None

        texts = [result["full_completion"] for result in last_results]
        if not completion_only:
            texts = [starts[0] + text for starts, text in zip(sequences, texts, strict=True)]
        if isinstance(prompt, list):
            return (texts, last_results) if return_last_results else texts
        return (texts[0], last_results[0]) if return_last_results else texts[0]

    def _run_to_end(
        self, jobs: list[DynamicJob], abort_event: threading.Event | None
    ) -> list[JobResult] | None:
        """Run some jobs, and return the last result of each, or None if they were aborted."""
        unfinished = set(jobs)
        last_results = {}
        other_results = []
        try:
            self.enqueue(jobs)
            while unfinished:
                for result in self.iterate():
                    if result["job"] not in unfinished:
                        other_results.append(result)
                    elif result["eos"]:
                        unfinished.remove(result["job"])
                        last_results[result["job"]] = result
                if abort_event is not None and abort_event.is_set():
                    return None
        finally:
            for job in unfinished:
                self.cancel(job)
            self._results[:0] = other_results
        return [last_results[job] for job in jobs]

    def _collect(self, run: JobRun) -> None:
        """Add whatever a job has to report to the results, without waiting for it."""
        # Asked first, so that the end of the prompt is reported before the first token.
        has_chunk = run.stream.wait(0)
        self._results += run.prefill_results()
        if not has_chunk:
            return
        try:
            result = run.streaming_result(next(run.stream, None))
            if result["eos"]:
                run.add_summary(result, run.stream.result.metrics)
                self._remove(run.job)
        except BaseException:
            self._remove(run.job)
            raise
        self._results.append(result)


def _for_each_prompt(prompt: object, name: str, value: object) -> list[Any]:
    """Return an argument of `generate` for each prompt. A list of prompts needs a list of them."""
    if not isinstance(prompt, list):
        return [value]
    if not value:
        return [None] * len(prompt)
    if not isinstance(value, list) or len(value) != len(prompt):
        raise RequestError(
            f"{name} is {short_repr(value)}, and should have a list of {name}, or None, for each "
            f"of the {len(prompt)} prompts."
        )
    return value
