"""The public API, on the CPU backend."""

import asyncio
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import EXL2, GPTQ, copy_of, edit_json, edit_tensors, random_ids

import exlkit
from exlkit import ExlkitError

ENDLESS = {"ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def roomy():
    """Its context is too long for a reply to fill before a test has cancelled it."""
    with exlkit.load(GPTQ, context=200_000) as loaded:
        yield loaded


@pytest.mark.parametrize("fixture", ["model", "exl2_model"])
def test_streamed_equals_whole(fixture, request):
    model = request.getfixturevalue(fixture)
    for seed in range(10):
        options = {"max_tokens": 40, "seed": seed, "temperature": 2, "ignore_eos": True}
        stream = model.stream("The value", **options)
        chunks = list(stream)
        whole = model.generate("The value", **options)
        assert "".join(chunk.text for chunk in chunks) == stream.result.text == whole.text
        assert [token for chunk in chunks for token in chunk.token_ids] == whole.token_ids
        assert whole.text == model.tokenizer.decode(whole.token_ids)
        assert (whole.finish_reason, whole.metrics.generated_tokens) == ("length", 40)


def test_a_stop_string_cuts_the_same_reply(model):
    whole = model.generate("The", max_tokens=40, **ENDLESS).text
    stop = whole[20:26]
    result = model.generate("The", max_tokens=40, stop=stop, **ENDLESS)
    assert (result.text, result.finish_reason) == (whole[: whole.index(stop)], "stop")


@pytest.mark.parametrize("folder", [GPTQ, EXL2])
@pytest.mark.parametrize("cache_tokens", [256, 4096])
def test_any_batch_gives_the_tokens_of_a_run_alone(folder, cache_tokens):
    prompts = [random_ids(length, seed=length % 2) for length in (1, 150, 7, 64, 65, 33, 150, 100)]
    options = {"max_tokens": 70, "temperature": 1.0, **ENDLESS}
    with exlkit.load(folder, threads=1, reuse_prefix=False) as cold:
        alone = [cold.generate(prompt, **options) for prompt in prompts]
    with exlkit.load(folder, context=256, cache_tokens=cache_tokens, threads=3) as shared:
        batched = shared.generate_many(prompts, **options)
    assert [one.token_ids for one in batched] == [one.token_ids for one in alone]
    assert [one.prompt_token_ids for one in batched] == prompts
    assert any(one.metrics.cached_tokens for one in batched)
    assert not any(one.metrics.cached_tokens for one in alone)


def test_logits_are_the_same_bits_however_they_are_reached(model):
    ids = random_ids(200)
    whole = model.logits(ids)
    with exlkit.load(GPTQ, threads=5) as other:
        for length in (1, 2, 33, 65, 200):
            assert np.array_equal(other.logits(ids[:length]), whole[:length])
    tokens = model.generate(ids, temperature=0, max_tokens=30, ignore_eos=True).token_ids
    assert model.logits(ids + tokens)[199:-1].argmax(axis=1).tolist() == tokens


def test_threads_and_tasks_share_a_model(model):
    prompts = [random_ids(20, seed) for seed in range(8)]
    wanted = [model.generate(prompt, max_tokens=20, **ENDLESS).text for prompt in prompts]

    async def read(prompt):
        return "".join([c.text async for c in model.stream(prompt, max_tokens=20, **ENDLESS)])

    async def read_all():
        return await asyncio.gather(*map(read, prompts))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: asyncio.run(read_all()), range(3))) == [wanted] * 3


def test_a_full_context_ends_the_reply():
    with exlkit.load(GPTQ, context=20) as model:
        result = model.generate([5] * 15, **ENDLESS)
        assert (result.finish_reason, len(result.token_ids)) == ("context", 5)
        assert model.logits([5] * 20).shape == (20, 512)
        with pytest.raises(ExlkitError, match=r"21 tokens.*context is 20"):
            model.generate([5] * 21)


def test_cancel_and_break(roomy):
    stream = roomy.stream("Hi", **ENDLESS)
    text = next(stream).text
    stream.cancel()
    text += "".join(chunk.text for chunk in stream)
    assert (stream.result.finish_reason, stream.result.text) == ("cancelled", text)

    stream = roomy.stream("Hi", **ENDLESS)
    for _ in stream:
        break
    assert stream.result.finish_reason == "cancelled"


def test_async_break_and_task_cancellation(roomy):
    async def consume(stream):
        async for _ in stream:
            pass

    async def main():
        first, second = (roomy.stream("Hi", **ENDLESS) for _ in range(2))
        async for _ in first:
            break
        assert first.result.finish_reason == "cancelled"
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(consume(second), 0.02)
        assert second.result.finish_reason == "cancelled"

    asyncio.run(main())


def test_a_dropped_stream_is_cancelled(roomy):
    stream = roomy.stream("Hi", **ENDLESS)
    channel = stream._channel
    del stream
    channel.wait(channel.has_ended)
    assert channel.result().finish_reason == "cancelled"


def test_closing_ends_streams_and_threads():
    before = threading.active_count()
    with exlkit.load(GPTQ, context=200_000) as model:
        stream = model.stream("Hi", **ENDLESS)
    assert stream.result.finish_reason == "cancelled"
    model.close()
    with pytest.raises(ExlkitError, match="closed"):
        model.generate("Hi")
    assert exlkit.load(GPTQ).stream("Hi", max_tokens=9, **ENDLESS).result.finish_reason == "length"
    gc.collect()
    assert threading.active_count() == before


def test_an_unread_stream_still_runs_to_its_end(model):
    stream = model.stream("Hi", max_tokens=5, **ENDLESS)
    metrics = stream.result.metrics
    assert metrics.decode_tokens_per_second == 4 / metrics.decode_seconds
    assert len(list(stream)) == 5


def test_flags_override_the_models_defaults(tmp_path, model):
    folder = copy_of(GPTQ, tmp_path)
    edit_json(folder / "generation_config.json", top_k=1)
    greedy = model.generate("Hi", max_tokens=20, temperature=0).token_ids
    with exlkit.load(folder) as narrow:
        assert narrow.generate("Hi", max_tokens=20, seed=0).token_ids == greedy
        assert narrow.generate("Hi", max_tokens=20, seed=0, top_k=0).token_ids != greedy


def test_nan_fails_only_the_request_that_meets_it(tmp_path, model):
    folder = copy_of(GPTQ, tmp_path)
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][1].fill(np.nan))
    options = {"max_tokens": 80, "logit_bias": {1: -np.inf}, **ENDLESS}
    with exlkit.load(folder, context=128) as damaged:
        with pytest.raises(ExlkitError, match="nan"):
            damaged.generate([5, 1] + [5] * 120)
        # This one is given the pages that are now full of NaN.
        assert damaged.generate([6], **options).text == model.generate([6], **options).text


@pytest.mark.parametrize(
    ("prompt", "options", "named"),
    [
        ("Hi", {"temprature": 1}, "temprature. Did you mean temperature"),
        ("Hi", {"temperature": -1}, "temperature is -1"),
        ("Hi", {"temperature": float("nan")}, "temperature is nan"),
        ("Hi", {"top_p": 1.5}, "top_p"),
        ("Hi", {"max_tokens": -1}, "max_tokens"),
        ("Hi", {"max_tokens": 2, "min_tokens": 3}, "min_tokens is 3"),
        ("Hi", {"logits_processor": 1}, "should be a function"),
        ("Hi", {"adapter": "sql"}, "no adapter named 'sql'"),
        ("Hi", {"options": {"seed": 1}}, "should be an exlkit.Options"),
        ("Hi", {"max_tokens": True}, "max_tokens"),
        ("Hi", {"seed": "1"}, "seed"),
        ("Hi", {"stop": [None]}, "stop"),
        ("Hi", {"stop": 512}, "stop holds 512"),
        ("Hi", {"logit_bias": {512: 1}}, "logit_bias holds 512"),
        ("Hi", {"logit_bias": [1]}, "logit_bias"),
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([-1], {}, "holds -1"),
        ([1.0], {}, "holds 1.0"),
        (["Hi"], {}, "holds 'Hi'"),
        (None, {}, "should be a string"),
        ({"role": "user", "content": "Hi"}, {}, "list of messages"),
    ],
)
def test_bad_requests(model, prompt, options, named):
    with pytest.raises(exlkit.RequestError, match=named):
        model.stream(prompt, **options)


def test_generate_many_names_the_bad_prompt(model):
    assert model.generate_many([]) == []
    with pytest.raises(ExlkitError, match=r"prompts\[1\]"):
        model.generate_many(["Hi", ""])
    with pytest.raises(ExlkitError, match="list of prompts"):
        model.generate_many("Hi")


def test_the_library_is_quiet_and_light_and_exits_with_a_stream_running():
    program = f"""
import sys, exlkit
model = exlkit.load({str(GPTQ)!r}, context=200_000)
stream = model.stream("Hi", ignore_eos=True)
next(stream)
assert not {{"torch", "transformers", "exllamav2", "huggingface_hub"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


@pytest.mark.parametrize("options", [{}, {"token_healing": True}])
@pytest.mark.parametrize("prompt", ["Once upon", [5, 6, 7], [{"role": "user", "content": "Hi"}]])
def test_encode_gives_the_ids_that_a_request_computes(model, prompt, options):
    result = model.generate(prompt, max_tokens=1, **options)
    assert model.encode(prompt, **options) == result.prompt_token_ids


def test_encode_counts_a_prompt_that_does_not_fit(model):
    assert len(model.encode("word " * 5000)) > model.info.context


def test_loading_reports_its_progress_to_a_callback(capsys):
    reports = []
    with exlkit.load(GPTQ, progress=reports.append) as model:
        layers = model.info.layers
    assert reports == [exlkit.Progress("loading", done, layers) for done in range(layers + 1)]
    assert capsys.readouterr() == ("", "")
