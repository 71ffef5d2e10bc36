"""The engine against a naive loop, over a fake backend."""

import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from fake_backend import VOCAB, FakeBackend, Letters, naive_logits
from helpers import wait_until

from exlkit import BackendError, Options, RequestError, Result, Stream
from exlkit.backends.protocol import Limits
from exlkit.generation import engine as engine_module
from exlkit.generation import generation_job, scheduler
from exlkit.generation.assembler import ReplyAssembler
from exlkit.generation.bans import BanGuard, banned_automaton
from exlkit.generation.channel import Channel
from exlkit.generation.draft_model import ModelProposer
from exlkit.generation.drafts import NgramProposer
from exlkit.generation.engine import STEP_SECONDS, Engine
from exlkit.generation.generation_job import GenerationJob
from exlkit.generation.guidance import GuidanceJob, _log_softmax
from exlkit.generation.jobs import PassTime
from exlkit.generation.logits_jobs import LogitsJob, PrefillJob, ScoringJob
from exlkit.generation.reply import Reply, StopConditions
from exlkit.generation.sampler import Sampler
from exlkit.generation.timing import Timing
from exlkit.generation.worker import Worker

NONE = np.array([], np.intp)


class Request:
    def __init__(self, prompt, context=64, **options):
        self.prompt = prompt
        self.context = context
        self.options = Options(**{"temperature": 1, "seed": len(prompt)} | options)
        self.channel = Channel(self.options.read_ahead)
        self.chunks = []
        banned = self.options.banned_strings
        self.guide = None
        if self.options.negative_prompt is not None:
            negative = list(self.options.negative_prompt)
            self.guide = GuidanceJob(negative, 2.0, None, self.options.adapter)
        self.job = GenerationJob(
            prompt,
            self.options,
            Sampler(self.options, prompt, NONE),
            Reply(StopConditions(Letters(), (), False)),
            ReplyAssembler(None, {}),
            self.channel,
            context=context,
            ban_guard=BanGuard(banned_automaton(banned)) if banned else None,
            guide=self.guide,
        )

    def read(self):
        """Take the chunks that are ready, and return all that there have been."""
        self.chunks += iter(self.channel.take, None)
        return self.chunks

    def alone(self):
        """The reply by a plain loop, which looks for banned strings in all of the text."""
        sampler, reply, blocked = Sampler(self.options, self.prompt, NONE), [], {}
        shown = 0  # tokens that began no banned string when they came, and cannot be taken back
        negative = list(self.options.negative_prompt or ())
        room = self.context - max(len(self.prompt), len(negative))
        while len(reply) < min(self.options.max_tokens, room):
            logits = naive_logits(self.prompt + reply, self.options.adapter)
            if negative:
                # Rounded as the job rounds it, since these logits have ties.
                negative_logits = naive_logits(negative + reply, self.options.adapter)
                logits = 2 * _log_softmax(logits) - _log_softmax(negative_logits)
            reply.append(sampler.sample(logits, blocked=blocked.get(tuple(reply), ())))
            text = "".join(chr(97 + token) for token in reply)
            for banned in self.options.banned_strings:
                start = next(i for i in range(len(text) + 1) if banned.startswith(text[i:]))
                shown = max(shown, start)
                if text.endswith(banned):
                    *reply, first = reply[: shown + 1]
                    blocked.setdefault(tuple(reply), []).append(first)
        return reply


class Proposer:
    def __init__(self, guess):
        self.guess = guess

    def propose(self, lengths):
        return {job: self.guess(job.tokens, length) for job, length in lengths.items()}


def random_proposer(rng):
    """One that is right always, sometimes or seldom."""
    oracle = ModelProposer(FakeBackend(pages=rng.choice([8, 40])), VOCAB)
    seldom = Proposer(lambda _, length: rng.choices(range(2), k=length))
    return rng.choice([None, oracle, oracle, NgramProposer(), seldom])


def drain(engine):
    for _ in range(5000):
        if engine.is_idle:
            return
        engine.step()
    raise AssertionError("the engine is stuck")


def run(engine, *requests):
    for request in requests:
        engine.submit(request.job)
    drain(engine)
    return [request.channel.result() for request in requests]


@pytest.mark.parametrize("first_seed", range(0, 500, 100))
def test_random_schedules(first_seed):
    cached = preempted = paused = accepted = drafted = 0
    for seed in range(first_seed, first_seed + 100):
        rng = random.Random(seed)
        size, pages = rng.choice([1, 2, 4, 5]), rng.randint(4, 12)
        backend = FakeBackend(size, pages, rng.randint(1, 5), rng.randint(1, 12))
        engine = Engine(backend, reuse_prefix=seed % 5 > 0, proposer=random_proposer(rng))
        context = min(size * pages, 30)
        requests, logits_jobs, histories = [], [], [[]]
        for _ in range(40):
            if rng.random() < 0.3:
                start = rng.choice(histories)[: rng.randint(0, context)]
                prompt = (start + rng.choices(range(2), k=rng.randint(1, 5)))[: context - 1]
                adapter = rng.choice([None, None, None, "a", "b"])
                if rng.random() < 0.25:
                    job = LogitsJob(prompt, rng.randint(0, len(prompt)), VOCAB, adapter)
                    logits_jobs.append(job)
                else:
                    options = {"max_tokens": rng.randint(0, 12), "temperature": rng.choice([0, 1])}
                    options["banned_strings"] = rng.choice([(), (), ["ab"], ["abc"]])
                    options["read_ahead"] = rng.choice([None, None, 1, 3])
                    if options["max_tokens"] and rng.random() < 0.3:
                        negative = rng.choices(range(2), k=rng.randint(1, context - 1))
                        options |= {"negative_prompt": negative, "guidance_scale": 2}
                    requests.append(Request(prompt, context, adapter=adapter, **options))
                    job = requests[-1].job
                histories.append(job.tokens)
                engine.submit(job)
                if requests and job is requests[-1].job and requests[-1].guide:
                    engine.submit(requests[-1].guide)
            if requests and rng.random() < 0.08:
                rng.choice(requests).channel.cancel()
            if requests and rng.random() < 0.5:
                rng.choice(requests).read()
            running = list(engine.scheduler.running)
            engine.step()
            preempted += sum(job in engine.scheduler.waiting for job in running)
            paused += len(engine.paused)
            held = {page for job in engine.jobs for page in job.pages}
            assert engine.scheduler.pool.available == pages - len(held), seed
        for request in requests:
            request.channel.run_to_end()
        drain(engine)

        assert engine.scheduler.pool.available == pages and not engine.paused, seed
        for request in requests:
            result = request.channel.result()
            wanted = request.alone()
            if result.finish_reason == "cancelled":
                assert request.job.is_cancelled
                wanted = wanted[: len(result.token_ids)]
            streamed = [token for chunk in request.read() for token in chunk.token_ids]
            assert result.token_ids == wanted == streamed, seed
            cached += result.metrics.cached_tokens
            accepted += result.metrics.accepted_tokens
            drafted += result.metrics.drafted_tokens
        for job in logits_jobs:
            job.wait()
            for end, row in enumerate(job.logits, len(job.tokens) - len(job.logits) + 1):
                assert np.array_equal(row, naive_logits(job.tokens[:end], job.adapter)), seed
    assert cached > 500 and preempted > 5 and paused > 100 and drafted > accepted + 100 > 200


def test_a_long_prompt_is_chunked_beside_a_decoding_request():
    backend = FakeBackend(max_tokens=8)
    run(Engine(backend), Request([1], max_tokens=4), Request([0] * 20, max_tokens=1))
    assert backend.passes == [[1, 7], [1, 7], [1, 6], [1]]


def test_only_new_tokens_are_computed():
    engine = Engine(backend := FakeBackend(max_tokens=32))
    (first,) = run(engine, Request([1, 2, 3, 4, 5, 0, 1], max_tokens=3))
    (second,) = run(engine, Request(first.prompt_token_ids + first.token_ids + [2], max_tokens=1))
    assert second.metrics.cached_tokens == 9 and backend.passes[-1] == [2]


def test_a_loop_over_logits_computes_one_token_a_step_and_evicts_nothing():
    engine = Engine(backend := FakeBackend(pages=16, max_tokens=32))
    other = [5] * 20
    run(engine, Request(other, max_tokens=0))
    for length in range(1, 40):
        engine.submit(LogitsJob([1] * length, 1, VOCAB))
        drain(engine)
    assert backend.passes[1:] == [[1]] * 39 and backend.copies == 0
    assert run(engine, Request([*other, 1], max_tokens=1))[0].metrics.cached_tokens == 20


def test_reused_pages_are_handed_out_in_rising_order():
    engine = Engine(FakeBackend(pages=5, max_tokens=32))
    run(engine, Request([1] * 20, max_tokens=0))
    engine.submit(job := Request([2] * 18, max_tokens=2).job)
    engine.step()
    assert job.pages == [0, 1, 2, 3, 4]


class TimedBackend:
    """Each pass moves a clock on by a fixed cost, and by 1 ms a token."""

    def __init__(self, fixed_seconds, min_chunk_tokens):
        self.limits = Limits(
            page_size=256,
            pages=32,
            max_spans=4,
            max_tokens=2048,
            vocab_size=VOCAB,
            min_chunk_tokens=min_chunk_tokens,
        )
        self.fixed_seconds = fixed_seconds
        self.now = 0.0
        self.chunks = []

    def perf_counter(self):
        return self.now

    thread_time = perf_counter

    def forward(self, spans):
        self.chunks.append(sum(len(span.tokens) for span in spans))
        self.now += self.fixed_seconds + self.chunks[-1] / 1000
        return np.zeros((sum(span.logits for span in spans), VOCAB), np.float32)

    def copy(self, source, target, count):
        raise AssertionError("nothing is shared")


@pytest.mark.parametrize(
    ("fixed_seconds", "min_chunk_tokens", "chunks"),
    [(0.4, 1024, [1024] * 4), (0, 32, [32, *[224] * 18, 32])],
)
@pytest.mark.parametrize("rows", [0, 4096])
def test_chunks_fit_a_step_unless_passes_have_a_fixed_cost(
    fixed_seconds, min_chunk_tokens, chunks, rows, monkeypatch
):
    backend = TimedBackend(fixed_seconds, min_chunk_tokens)
    monkeypatch.setattr(engine_module, "time", backend)
    engine = Engine(backend)
    engine.submit(PrefillJob([1] * 4096, rows=rows))
    drain(engine)
    assert backend.chunks == chunks


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    clock.thread_time = clock.perf_counter
    monkeypatch.setattr(engine_module, "time", clock)
    return clock


def costing(clock, seconds, prompt):
    request = Request(prompt, max_tokens=10)
    prepare_row = request.job.prepare_row

    def timed(rows, pass_time):
        clock.now += seconds * len(rows)
        return prepare_row(rows, pass_time)

    request.job.prepare_row = timed
    return request


def test_a_job_that_was_slow_alone_lets_newcomers_go_first(clock):
    engine = Engine(FakeBackend(pages=256, max_spans=64, max_tokens=64))
    engine.submit(costing(clock, 2 * STEP_SECONDS, [1]).job)
    engine.step()
    newcomers = [costing(clock, 0, [2]), costing(clock, 0, [3])]
    for request in newcomers:
        engine.submit(request.job)
    engine.step()
    assert [len(request.read()) for request in newcomers] == [1, 1]


def test_jobs_that_sample_slowly_take_turns_and_hold_up_no_other(clock):
    engine = Engine(FakeBackend(pages=256, max_spans=64, max_tokens=64))
    innocent = [costing(clock, 0, [1]), costing(clock, 0.002, [2])]
    slow = [costing(clock, 0.045, [3] * (1 + number % 3)) for number in range(40)]
    logits_job = LogitsJob([4, 5], 2, VOCAB)
    for job in [*(request.job for request in innocent + slow), logits_job]:
        engine.submit(job)
    for step in range(1, 11):
        began = clock.now
        engine.step()
        assert clock.now - began < STEP_SECONDS + 0.046
        assert [len(request.read()) for request in innocent] == [step, step]
    drain(engine)
    for request in slow:
        assert request.channel.result().token_ids == request.alone()
    assert np.array_equal(logits_job.logits, [naive_logits([4]), naive_logits([4, 5])])


def test_scoring_takes_a_bounded_number_of_rows_a_pass(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_REDUCED_LOGITS_BYTES", 5 * VOCAB * 4)
    engine = Engine(backend := FakeBackend(max_tokens=32))
    jobs = [ScoringJob([first], [1, 2, 3, 4, 5, 0, 1, 2], 0) for first in range(2)]
    for job in jobs:
        engine.submit(job)
    drain(engine)
    assert backend.passes == [[5], [3, 2], [5], [1]]
    assert [len(job.logprobs) for job in jobs] == [8, 8]


def test_drafts_save_passes_and_back_off_when_they_miss():
    backend, oracle = FakeBackend(max_tokens=16), ModelProposer(FakeBackend(max_tokens=16), VOCAB)
    run(Engine(backend, proposer=oracle), Request([1], max_tokens=45, temperature=0))
    assert backend.passes == [[1], [3], [5], [9], [9], [9], [9]]

    always_wrong = Proposer(lambda tokens, length: [int(naive_logits(tokens).argmin())] * length)
    engine = Engine(backend, proposer=always_wrong)
    (result,) = run(engine, Request([1], max_tokens=60, temperature=0))
    assert result.metrics.accepted_tokens == 0 < result.metrics.drafted_tokens < 9


def test_a_draft_model_computes_a_long_prompt_in_chunks_between_steps():
    draft = FakeBackend(pages=128, max_tokens=32)
    engine = Engine(FakeBackend(pages=128, max_tokens=256), proposer=ModelProposer(draft, VOCAB))
    options = {"context": 256, "temperature": 0}
    requests = [
        Request([1], max_tokens=90, **options),
        Request([2] * 200, max_tokens=40, **options),
    ]
    for request in requests:
        engine.submit(request.job)
    while not engine.is_idle:
        before = len(draft.passes)
        engine.step()
        assert sum(map(sum, draft.passes[before:])) <= 32 + 20
    for request in requests:
        result = request.channel.result()
        assert result.token_ids == request.alone() and result.metrics.accepted_tokens > 20
    assert [1, 1] in draft.passes  # the two were drafted in one batch


@pytest.mark.parametrize("seed", range(3))
def test_no_banned_string_survives_any_rewind(seed):
    rng = random.Random(seed)
    for trial in range(60):
        banned = ["".join(rng.choices("abcABC", k=rng.randint(1, 3))) for _ in range(5)]
        request = Request([1], max_tokens=40, banned_strings=banned, seed=trial)
        (result,) = run(Engine(FakeBackend()), request)
        assert len(result.text) == 40 and not any(one.lower() in result.text for one in banned)
        assert result.text == "".join(chunk.text for chunk in request.read())


def test_the_rewinds_for_one_token_are_limited(monkeypatch):
    monkeypatch.setattr(generation_job, "MAX_REWINDS_PER_TOKEN", 3)
    backend = FakeBackend()
    with pytest.raises(RequestError, match="ruled out 3 choices"):
        run(Engine(backend), Request([1], banned_strings=list("abcdef")))
    assert len(backend.passes) == 4


def test_one_failing_request_harms_no_other():
    banning = Request([1], max_tokens=3, logit_bias=dict.fromkeys(range(VOCAB), -np.inf))
    other = Request([2], max_tokens=3)
    with pytest.raises(RequestError, match="bans them all"):
        run(Engine(FakeBackend()), banning, other)
    assert other.channel.result().token_ids == other.alone()


def test_a_failed_step_ends_its_own_requests_and_those_that_wait_still_run(monkeypatch):
    backend = FakeBackend(max_spans=2)
    outcomes = iter([lambda spans: 1 / 0])
    forward = backend.forward
    monkeypatch.setattr(backend, "forward", lambda spans: next(outcomes, forward)(spans))
    worker = Worker(Engine(backend))
    requests = [Request([1], max_tokens=2) for _ in range(3)]
    streams = [Stream(request.channel, worker, None) for request in requests]
    worker.submit([request.job for request in requests])
    for stream in streams[:2]:
        with pytest.raises(BackendError, match="ZeroDivisionError"):
            next(stream)
    assert isinstance(streams[2].result, Result)
    worker.close()
    assert worker.engine.scheduler.pool.available == backend.limits.pages


def test_health_follows_the_backend_without_another_request(monkeypatch):
    monkeypatch.setattr("exlkit.generation.worker.PROBE_SECONDS", 0.001)
    backend = FakeBackend()
    worker = Worker(Engine(backend))
    attempts = threading.Semaphore(0)

    def fail(spans):
        attempts.release()
        raise OSError("the device is gone")

    with monkeypatch.context() as patch:
        patch.setattr(backend, "forward", fail)
        worker.submit([Request([1]).job])
        assert all(attempts.acquire(timeout=30) for _ in range(3))
        assert "the device is gone" in worker.status().problem
    wait_until(lambda: worker.status().healthy)
    worker.close()
    assert backend.passes == [[1]]


def test_rates_count_what_was_computed():
    timing = Timing(prompt_tokens=100, submitted=10.0)
    assert timing.metrics(1).first_token_seconds is None
    assert timing.metrics(1).prompt_tokens_per_second is None
    timing.record_pass(40, 32, PassTime(11.0, 12.0))
    timing.record_pass(72, 28, PassTime(12.5, 13.0))
    timing.record_token(13.0)
    assert timing.metrics(1).decode_tokens_per_second is None
    for now in (13.25, 13.5):
        timing.record_pass(100, 1, PassTime(now - 0.25, now))
        timing.record_token(now)
    metrics = timing.metrics(3)
    assert (metrics.cached_tokens, metrics.queue_seconds, metrics.first_token_seconds) == (40, 1, 3)
    assert (metrics.prompt_tokens_per_second, metrics.decode_tokens_per_second) == (40, 4)
