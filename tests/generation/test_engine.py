"""The engine against a naive loop, over a fake backend."""

import random

import numpy as np
import pytest
from fake_backend import VOCAB, FakeBackend, Letters, naive_logits

from exlkit import ExlkitError, Options, Result
from exlkit.generation.drafts import Drafter, ModelProposer, NgramProposer
from exlkit.generation.engine import Engine
from exlkit.generation.generation_job import GenerationJob
from exlkit.generation.jobs import LogitsJob
from exlkit.generation.reply import Reply
from exlkit.generation.sampler import Sampler
from exlkit.generation.stream import Channel
from exlkit.generation.timing import Timing
from exlkit.generation.worker import Worker

NONE = np.array([], np.intp)


class Request:
    def __init__(self, prompt, context=64, emit=None, guess=None, **options):
        self.prompt, self.context, self.events = prompt, context, []
        self.options = Options(**{"temperature": 1, "seed": len(prompt)} | options)
        self.job = GenerationJob(
            prompt,
            self.options,
            Sampler(self.options, prompt, NONE),
            Reply(Letters(), (), self.options),
            drafter=guess and Drafter(guess),
            context=context,
            emit=emit or self.events.append,
        )

    def alone(self):
        """The reply by a plain loop, which looks for banned strings in all of the text."""
        sampler, reply, blocked = Sampler(self.options, self.prompt, NONE), [], {}
        shown = 0  # tokens that began no banned string when they came, and cannot be taken back
        while len(reply) < min(self.options.max_tokens, self.context - len(self.prompt)):
            logits = naive_logits(self.prompt + reply)
            reply.append(sampler.sample(logits, blocked=blocked.get(tuple(reply), ())))
            text = "".join(chr(97 + token) for token in reply)
            for banned in self.options.banned_strings:
                start = next(i for i in range(len(text) + 1) if banned.startswith(text[i:]))
                shown = max(shown, start)
                if text.endswith(banned):
                    *reply, first = reply[: shown + 1]
                    blocked.setdefault(tuple(reply), []).append(first)
        return reply


def guesser(rng):
    """Right always, sometimes or seldom."""
    oracle = ModelProposer(Engine(FakeBackend(pages=12)), VOCAB)
    return rng.choice(
        [None, oracle, NgramProposer(), lambda _, most: rng.choices(range(2), k=most)]
    )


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
    return [request.events[-1] for request in requests]


@pytest.mark.parametrize("first_seed", range(0, 500, 100))
def test_random_schedules(first_seed):
    cached = preempted = accepted = drafted = 0
    for seed in range(first_seed, first_seed + 100):
        rng = random.Random(seed)
        size, pages = rng.choice([1, 2, 4, 5]), rng.randint(4, 12)
        backend = FakeBackend(size, pages, rng.randint(1, 5), rng.randint(1, 12))
        engine, context = Engine(backend, reuse_prefix=seed % 5 > 0), min(size * pages, 30)
        requests, scorings, histories = [], [], [[]]
        for _ in range(40):
            if rng.random() < 0.3:
                start = rng.choice(histories)[: rng.randint(0, context)]
                prompt = (start + rng.choices(range(2), k=rng.randint(1, 5)))[: context - 1]
                if rng.random() < 0.15:
                    scorings.append(job := LogitsJob(prompt, VOCAB))
                else:
                    options = {"max_tokens": rng.randint(1, 12), "temperature": rng.choice([0, 1])}
                    options["banned_strings"] = rng.choice([(), (), ["ab"], ["abc"]])
                    requests.append(Request(prompt, context, guess=guesser(rng), **options))
                    job = requests[-1].job
                histories.append(job.tokens)
                engine.submit(job)
            if requests and rng.random() < 0.08:
                rng.choice(requests).job.cancelled = True
            running = list(engine.scheduler.running)
            engine.step()
            preempted += sum(job in engine.scheduler.waiting for job in running)
            held = {page for job in engine.jobs for page in job.pages}
            assert engine.scheduler.pool.available == pages - len(held), seed
        drain(engine)

        assert engine.scheduler.pool.available == pages, seed
        for request in requests:
            *chunks, result = request.events
            wanted = request.alone()
            if result.finish_reason == "cancelled":
                assert request.job.cancelled
                wanted = wanted[: len(result.token_ids)]
            assert result.token_ids == wanted == [n for c in chunks for n in c.token_ids], seed
            cached += result.metrics.cached_tokens
            accepted += result.metrics.accepted_tokens
            drafted += result.metrics.drafted_tokens
        for job in scorings:
            wanted = [naive_logits(job.tokens[: end + 1]) for end in range(len(job.tokens))]
            assert np.array_equal(job.logits.result(0), wanted), seed
    assert cached > 500 and preempted > 10 and drafted > accepted + 100 > 200


def test_a_long_prompt_is_chunked_beside_a_decoding_request():
    backend = FakeBackend(max_tokens=8)
    run(Engine(backend), Request([1], max_tokens=4), Request([0] * 20, max_tokens=1))
    assert backend.passes == [[1, 7], [1, 7], [1, 6], [1]]


def test_only_new_tokens_are_computed():
    engine = Engine(backend := FakeBackend(max_tokens=32))
    (first,) = run(engine, Request([1, 2, 3, 4, 5, 0, 1], max_tokens=3))
    (second,) = run(engine, Request(first.prompt_token_ids + first.token_ids + [2], max_tokens=1))
    assert second.metrics.cached_tokens == 9 and backend.passes[-1] == [2]


def test_drafts_save_passes_and_back_off_when_they_miss():
    backend, oracle = FakeBackend(max_tokens=16), ModelProposer(Engine(FakeBackend()), VOCAB)
    run(Engine(backend), Request([1], max_tokens=45, temperature=0, guess=oracle))
    assert backend.passes == [[1], [3], [5], [9], [9], [9], [9]]

    def always_wrong(tokens, most):
        return [int(naive_logits(tokens).argmin())] * most

    (result,) = run(Engine(backend), Request([1], max_tokens=60, temperature=0, guess=always_wrong))
    assert result.metrics.accepted_tokens == 0 < result.metrics.drafted_tokens < 9


@pytest.mark.parametrize("seed", range(3))
def test_no_banned_string_survives_any_rewind(seed):
    rng = random.Random(seed)
    for trial in range(60):
        banned = ["".join(rng.choices("abcABC", k=rng.randint(1, 3))) for _ in range(5)]
        request = Request([1], max_tokens=40, banned_strings=banned, seed=trial)
        (result,) = run(Engine(FakeBackend()), request)
        assert len(result.text) == 40 and not any(one.lower() in result.text for one in banned)
        assert result.text == "".join(chunk.text for chunk in request.events[:-1])


def test_one_failing_request_harms_no_other():
    banning = Request([1], max_tokens=3, logit_bias=dict.fromkeys(range(VOCAB), -np.inf))
    other = Request([2], max_tokens=3)
    error, result = run(Engine(FakeBackend()), banning, other)
    assert isinstance(error, ExlkitError) and result.token_ids == other.alone()


def test_a_backend_failure_wakes_every_stream_and_the_next_request_runs(monkeypatch):
    backend = FakeBackend(max_spans=1)
    worker, channels = Worker(Engine(backend)), [Channel() for _ in range(4)]
    jobs = [Request([1], max_tokens=2, emit=channel.put).job for channel in channels]
    with monkeypatch.context() as patch:
        patch.setattr(backend, "forward", lambda spans: 1 / 0)
        worker.submit(jobs[:3])
        for channel in channels[:3]:
            with pytest.raises(ExlkitError, match="ZeroDivisionError"):
                channel.take()
    worker.submit(jobs[3:])
    assert isinstance(channels[3].result(), Result)
    worker.close()
    assert worker.engine.scheduler.pool.available == backend.limits.pages


def test_rates_count_what_was_computed():
    timing = Timing(prompt_tokens=100, submitted=10.0)
    assert timing.metrics(1).first_token_seconds is None
    assert timing.metrics(1).prompt_tokens_per_second is None
    timing.note_pass(40, 32, began=11.0, ended=12.0)
    timing.note_pass(72, 28, began=12.5, ended=13.0)
    timing.note_token(13.0)
    assert timing.metrics(1).decode_tokens_per_second is None
    for now in (13.25, 13.5):
        timing.note_pass(100, 1, began=now - 0.25, ended=now)
        timing.note_token(now)
    metrics = timing.metrics(3)
    assert (metrics.cached_tokens, metrics.queue_seconds, metrics.first_token_seconds) == (40, 1, 3)
    assert (metrics.prompt_tokens_per_second, metrics.decode_tokens_per_second) == (40, 4)
