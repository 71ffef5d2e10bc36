"""What an app needs of a model: streams that can be awaited, watched and paced, and `fit`."""

import asyncio
import subprocess
import sys
import threading

import pytest
from helpers import GPTQ, backend_of, random_ids, wait_until, worker_of

import exlkit
from exlkit import Progress, PromptTooLongError, RequestError

ENDLESS = {"ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def roomy():
    """Its context is too long for a reply to fill before a test has cancelled it."""
    with exlkit.load(GPTQ, context=200_000) as loaded:
        yield loaded


@pytest.fixture
def gate(roomy, monkeypatch):
    """Each release of it lets the engine run one forward pass."""
    backend, semaphore = backend_of(roomy), threading.Semaphore(0)
    forward = backend.forward

    def gated(spans):
        assert semaphore.acquire(timeout=30)
        return forward(spans)

    wait_until(lambda: worker_of(roomy).engine.is_idle)
    monkeypatch.setattr(backend, "forward", gated)
    yield semaphore
    semaphore.release(1000)


def test_awaiting_a_stream_leaves_the_event_loop_free(roomy, gate):
    async def main():
        stream = roomy.stream("Hi", max_tokens=3, **ENDLESS)
        asyncio.get_running_loop().call_soon(gate.release, 3)
        result = await stream
        assert result is await stream is stream.result
        return result

    assert len(asyncio.run(main()).token_ids) == 3


def test_leaving_a_with_block_or_cancelling_an_await_ends_the_reply(roomy):
    with roomy.stream("Hi", **ENDLESS) as stream:
        next(stream)
    assert stream.result.finish_reason == "cancelled"

    async def main():
        async with roomy.stream("Hi", **ENDLESS) as first:
            await anext(first)
        second = roomy.stream("Hi", **ENDLESS)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(second, 0.01)
        return [(await stream).finish_reason for stream in (first, second)]

    assert asyncio.run(main()) == ["cancelled"] * 2


def test_a_reply_outlives_an_event_loop_that_closed_while_waiting_for_it(roomy, gate):
    stream = roomy.stream("Hi", max_tokens=3, **ENDLESS)
    waiting = anext(stream)

    async def start_waiting():
        waiting.send(None)

    asyncio.run(start_waiting())
    gate.release(3)
    assert len(stream.result.token_ids) == 3
    waiting.close()


def test_a_long_prompt_is_encoded_off_the_event_loop(roomy, monkeypatch):
    chat = [{"role": "user", "content": "word " * 12_000}]
    wanted = roomy.encode(chat)
    may_encode, encode = threading.Event(), roomy._prompts.encode

    def held_up(prompt, options):
        assert may_encode.wait(30)
        return encode(prompt, options)

    async def main():
        with pytest.raises(RequestError, match="temperature"):
            roomy.stream(chat, temperature=-1)
        with pytest.raises(PromptTooLongError):
            roomy.stream("word " * 1_000_000)
        monkeypatch.setattr(roomy._prompts, "encode", held_up)
        stream, failing = roomy.stream(chat), roomy.stream(chat, regex="(")
        assert stream.progress.stage == "encoding"
        chat[0]["content"] = "changed"
        stream.cancel()
        may_encode.set()
        with pytest.raises(RequestError, match="regex"):
            await failing
        return await stream

    result = asyncio.run(main())
    assert (result.prompt_token_ids, result.finish_reason) == (wanted, "cancelled")


def test_progress_and_status_follow_a_request(roomy, gate):
    idle = roomy.status
    assert (idle.running, idle.waiting, idle.healthy) == (0, 0, True)
    assert idle.free_cache_tokens == roomy.info.cache_tokens

    stream = roomy.stream(random_ids(600, seed=7), max_tokens=1)
    assert stream.progress == Progress("queued", 0, 600) and not stream.wait(0.001)
    wait_until(lambda: roomy.status.running == 1)
    assert idle.free_cache_tokens - roomy.status.free_cache_tokens >= 600
    other = roomy.stream("Hi", max_tokens=1)
    assert roomy.status.waiting == 1
    gate.release()
    wait_until(lambda: stream.progress.stage == "prompt")
    assert 0 < stream.progress.done < 600 and not stream.wait(0)
    gate.release(100)
    assert stream.wait() and stream.progress == Progress("reply", 600, 600)
    assert other.result and stream.result and roomy.status == idle


def test_read_ahead_paces_the_engine_and_changes_no_token(roomy):
    wanted = roomy.generate("Hi", max_tokens=60, **ENDLESS).token_ids
    sampled = []
    options = {"read_ahead": 4, "logits_processor": lambda ids, _: sampled.append(len(ids))}
    stream = roomy.stream("Hi", max_tokens=60, **options, **ENDLESS)
    for read in range(1, 20):
        next(stream)
        wait_until(lambda: worker_of(roomy).engine.is_idle)
        assert len(sampled) <= read + 4
    assert stream.result.token_ids == wanted


@pytest.mark.parametrize("ending", ["cancel", "close"])
def test_a_paused_reply_can_be_ended(ending):
    with exlkit.load(GPTQ) as model:
        stream = model.stream("Hi", read_ahead=2, **ENDLESS)
        wait_until(lambda: worker_of(model).engine.paused)
        assert model.status.free_pages == model.status.pages
        stream.cancel() if ending == "cancel" else model.close()
        assert (stream.result.finish_reason, len(stream.result.token_ids)) == ("cancelled", 2)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no fork")
def test_a_forked_child_gets_errors_and_never_hangs():
    program = f"""
import asyncio, os, signal, exlkit
model = exlkit.load({str(GPTQ)!r}, context=200_000)
ended, running = model.stream("Hi", max_tokens=3), model.stream("Hi", ignore_eos=True)
ended.result
async def awaited():
    await running
if os.fork() == 0:
    signal.alarm(30)
    assert list(ended) and not model.status.healthy
    for call in (lambda: list(running), lambda: running.result, lambda: asyncio.run(awaited()),
                 lambda: model.generate("Hi"), lambda: model.logits([5])):
        try:
            call()
        except exlkit.BackendError as error:
            print("fork" in str(error), end=" ")
    model.close()
else:
    print(os.wait()[1], next(running).token_ids != [])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=90)
    assert done.stdout.split() == [b"True"] * 5 + [b"0", b"True"], done.stderr


def test_fit_leaves_room_for_the_reply(model):
    chat = [{"role": "system", "content": "Be brief."}]
    for turn in range(500):
        chat += [{"role": "user", "content": f"Q{turn}"}, {"role": "assistant", "content": "A"}]
    chat.pop()
    context = model.info.context
    for room, arguments in [
        (100, {"reply_tokens": 100, "max_tokens": 5}),
        (200, {"max_tokens": 200}),
        (context // 4, {}),
    ]:
        kept = model.fit(chat, **arguments)
        assert kept == [chat[0], *chat[1 - len(kept) :]] and kept[-1] is chat[-1]
        one_turn_more = [chat[0], *chat[-1 - len(kept) :]]
        assert len(model.encode(kept)) + room <= context < len(model.encode(one_turn_more)) + room
    assert model.fit(chat[:4]) == chat[:4]

    with pytest.raises(PromptTooLongError, match=f"{context - 2} tokens of reply") as caught:
        model.fit(chat, reply_tokens=context - 2)
    assert caught.value.limit == 2
    with pytest.raises(RequestError, match="max_tokens is 99999"):
        model.fit(chat, max_tokens=99_999)
    with pytest.raises(RequestError, match="list of messages"):
        model.fit("Hello")
