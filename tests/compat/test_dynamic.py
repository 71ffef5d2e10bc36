import asyncio
import threading

import numpy as np
import pytest
import torch
from helpers import GPTQ, ROOT, backend_of, random_ids, wait_until

import exlkit
from exlkit import BackendError, PromptTooLongError, RequestError
from exlkit.compat import (
    DynamicGenerator,
    DynamicGeneratorAsync,
    DynamicJob,
    DynamicJobAsync,
    Settings,
)

GREEDY = Settings.greedy()
PROMPT = [70, 71, 72]


def greedy(model, prompt, count, **options):
    return model.generate(prompt, temperature=0, max_tokens=count, ignore_eos=True, **options)


def job_for(prompt=PROMPT, count=20, **arguments):
    return DynamicJob(torch.tensor([prompt]), count, **{"gen_settings": GREEDY} | arguments)


def drain(generator):
    results = []
    while generator.num_remaining_jobs():
        results += generator.iterate()
    return results


def results_of(model, job):
    generator = DynamicGenerator(model)
    generator.enqueue(job)
    return drain(generator)


def joined(results, key):
    return torch.cat([result[key] for result in results if key in result], dim=1)[0]


def text_of(results):
    return "".join(result.get("text", "") for result in results)


def test_jobs_go_through_their_stages_and_give_what_generate_gives(model):
    generator = DynamicGenerator(model, max_batch_size=2)
    prompts = [random_ids(length, seed=length) for length in (300, 5, 40)]
    jobs = [job_for(prompt, 50, identifier=index) for index, prompt in enumerate(prompts)]
    assert generator.enqueue(jobs) == [0, 1, 2] and generator.num_pending_jobs() == 3
    results = generator.iterate()
    assert (generator.active_jobs, generator.pending_jobs) == (jobs[:2], jobs[2:])
    results += drain(generator)
    assert generator.iterate() == []

    for index, prompt in enumerate(prompts):
        own = [result for result in results if result["job"] is jobs[index]]
        stages = [result["stage"] for result in own]
        prefills = stages.count("prefill")
        assert stages == ["started"] + ["prefill"] * prefills + ["streaming"] * 50
        assert own[prefills]["curr_progress"] == own[prefills]["max_progress"] == len(prompt)
        assert {(result["serial"], result["identifier"]) for result in own} == {(index, index)}
        assert [result["eos"] for result in own] == [False] * (len(own) - 1) + [True]
        wanted, last = greedy(model, prompt, 50), own[-1]
        assert joined(own, "token_ids").tolist() == wanted.token_ids
        assert text_of(own) == last["full_completion"] == wanted.text
        assert (last["eos_reason"], last["new_tokens"]) == ("max_new_tokens", 50)
        assert last["prompt_tokens"] == len(prompt) > last["cached_tokens"]
        assert min(last["time_enqueued"], last["time_prefill"], last["time_generate"]) > 0


def test_stop_conditions_say_what_triggered_them(model):
    whole = greedy(model, PROMPT, 30)
    token = whole.token_ids[6]
    results = results_of(model, job_for(stop_conditions={token}))
    assert joined(results, "token_ids").tolist() == whole.token_ids[: whole.token_ids.index(token)]
    assert results[-1]["eos_reason"] == "stop_token"
    assert results[-1]["eos_triggering_token_id"] == results[-1]["held"]["token_ids"] == token

    later = results_of(model, job_for(stop_conditions=[token], min_new_tokens=15))
    assert later[-1]["new_tokens"] > 15 and token not in joined(later, "token_ids")

    stop = whole.text[8:14]
    results = results_of(model, job_for(stop_conditions=[stop]))
    assert text_of(results) == results[-1]["full_completion"] == whole.text[:8]
    assert (results[-1]["eos_reason"], results[-1]["eos_triggering_string"]) == (
        "stop_string",
        stop,
    )


def test_a_stop_token_that_restores_a_healed_prompt_ends_nothing(model):
    prompt = model.tokenizer.encode("value of t")
    settings = Settings.greedy()
    settings.token_bias = 100.0 * (torch.arange(model.info.vocab_size) == prompt[-1])
    job = job_for(prompt, gen_settings=settings, token_healing=True, stop_conditions=prompt[-1:])
    last = results_of(model, job)[-1]
    assert (last["eos_reason"], last["new_tokens"]) == ("stop_token", 1)


@pytest.mark.parametrize("extra", [{}, {"top_a": 1e-9}])
def test_healing_bans_probabilities_and_logits(exl2_model, extra):
    prompt = exl2_model.tokenizer.encode("the val")
    options = {"token_healing": True, "banned_strings": ["e", "in"]}
    wanted = greedy(exl2_model, prompt, 31, **options)
    settings = Settings.greedy(**extra)
    outputs = {"return_probs": True, "return_top_tokens": 2, "return_logits": True}
    job = job_for(prompt, 30, gen_settings=settings, **options, **outputs)
    results = results_of(exl2_model, job)
    assert text_of(results) == wanted.text and results[-1]["new_tokens"] == 30
    assert joined(results, "token_ids").tolist() == wanted.token_ids
    assert joined(results, "top_k_tokens")[:, 0].tolist() == wanted.token_ids
    assert joined(results, "token_probs").tolist() == [1] * 31
    assert joined(results, "top_k_probs").tolist() == [[1, 0]] * 31
    found = joined(results, "logits").numpy()
    rows = exl2_model.logits(wanted.prompt_token_ids + wanted.token_ids[:-1], last=31)
    is_open = np.isfinite(found)
    assert is_open.mean() > 0.9 and np.array_equal(found[is_open], rows[is_open])


def test_generate(model):
    generator = DynamicGenerator(model)
    prompts = ["The", "A value"]
    texts = [greedy(model, prompt, 9).text for prompt in prompts]
    assert generator.generate("The", 9, gen_settings=GREEDY) == "The" + texts[0]
    found, last = generator.generate(
        prompts, 9, gen_settings=[GREEDY] * 2, completion_only=True, return_last_results=True
    )
    assert found == texts == [result["full_completion"] for result in last]
    assert generator.generate(["The"] * 2, 9, seed=4)[1] == generator.generate("The", 9, seed=5)

    generator.enqueue(job_for(count=3))
    abort = threading.Event()
    abort.set()
    assert generator.generate("The", 9, abort_event=abort) is None
    generator.generate("The", 20)
    assert text_of(drain(generator)) == greedy(model, PROMPT, 3).text


@pytest.mark.parametrize("extra", [{}, {"top_a": 1e-9}])
def test_guidance(model, extra):
    pair, scales = ("The", "A value of"), [1.0, 0.0, 2.5]
    settings = [Settings.greedy(cfg_scale=scale, **extra) for scale in scales]
    found = DynamicGenerator(model).generate([pair] * 3, 9, gen_settings=settings)
    guided = greedy(model, pair[0], 9, negative_prompt=pair[1], guidance_scale=2.5)
    wanted = [greedy(model, pair[0], 9), greedy(model, pair[1], 9), guided]
    assert found == ["The" + result.text for result in wanted] and len(set(found)) == 3

    longer = torch.tensor([[6] * (model.info.context - 4)])
    job = DynamicJob([torch.tensor([[5]]), longer], 9, gen_settings=settings[2])
    last = results_of(model, job)[-1]
    assert (last["new_tokens"], last["eos_reason"]) == (4, "max_new_tokens")


def test_cancelling_frees_the_engine(model):
    generator = DynamicGenerator(model, max_batch_size=2)
    jobs = [job_for(count=400) for _ in range(4)]
    generator.enqueue(jobs)
    generator.iterate()
    for job in (jobs[0], jobs[2], jobs[0]):
        generator.cancel(job)
    assert {result["job"] for result in generator.iterate()} <= {jobs[1], jobs[3]}
    assert generator.num_remaining_jobs() == generator.num_active_jobs() == 2
    generator.clear_queue()
    wait_until(lambda: model.status.running == model.status.waiting == 0)


def test_a_failing_job_raises_and_loses_no_other_result(model):
    generator, nothing = DynamicGenerator(model), Settings()
    nothing.allow_tokens(generator.tokenizer, [])
    generator.enqueue([job_for(), job_for(gen_settings=nothing)])
    results = []
    with pytest.raises(RequestError, match="No token can be sampled"):
        while generator.num_remaining_jobs():
            results += generator.iterate()
    assert text_of(results + drain(generator)) == greedy(model, PROMPT, 20).text


def test_drafts_are_counted_and_a_job_ends_with_the_context():
    with exlkit.load(GPTQ, draft_model=GPTQ, context=40) as model:
        last = results_of(model, job_for(count=100))[-1]
    assert (last["new_tokens"], last["eos_reason"]) == (37, "max_new_tokens")
    assert last["accepted_draft_tokens"] > 20 and last["rejected_draft_tokens"] == 0


def test_misuse_is_named(model):
    generator = DynamicGenerator(model, cache=None, use_ngram_draft=False)
    with pytest.raises(RequestError, match=r"use_ngram_draft.*exlkit\.load"):
        DynamicGenerator(model, use_ngram_draft=True)
    with pytest.raises(RequestError, match=r"embeddings is .*VisionTower"):
        job_for(embeddings=[object()])
    with pytest.raises(RequestError, match="cfg_scale goes with a pair"):
        generator.generate("Yes", 5, gen_settings=Settings(cfg_scale=0.0))
    with pytest.raises(RequestError, match="cfg_scale goes with a pair"):
        generator.generate(("Yes", "No"), 5)
    with pytest.raises(PromptTooLongError):
        generator.enqueue(job_for([5] * model.info.context))
    with pytest.raises(RequestError, match="holds 512"):
        generator.enqueue(job_for([512]))
    with pytest.raises(RequestError, match="no adapter named 'sql'"):
        generator.set_loras("sql")
    with pytest.warns(UserWarning, match="max_chunk_size has no effect"):
        generator.max_chunk_size = 512
    assert generator.num_remaining_jobs() == 0


def test_an_adapter_with_no_name_cannot_be_switched_off_and_says_so():
    with exlkit.load(GPTQ, lora=ROOT / "tests/data/families/tiny-llama-lora-qv") as model:
        generator = DynamicGenerator(model)
        with pytest.warns(UserWarning, match="applies to every job"):
            generator.set_loras(None)


def test_a_lone_stop_string_is_not_split_into_letters(model):
    generator = DynamicGenerator(model)
    whole = generator.generate("The value", 20, gen_settings=GREEDY, completion_only=True)
    arguments = {"gen_settings": GREEDY, "completion_only": True, "stop_conditions": whole[::-1]}
    assert generator.generate("The value", 20, **arguments) == whole != ""


def test_a_second_loop_over_an_ended_async_job_ends_at_once(model):
    async def main():
        job = DynamicJobAsync(DynamicGeneratorAsync(model), [PROMPT], 3, gen_settings=GREEDY)
        return [result async for result in job], [result async for result in job]

    first, second = asyncio.run(asyncio.wait_for(main(), 60))
    assert first[-1]["eos"] and second == []


def test_async_jobs_run_together_and_can_be_cancelled(model):
    async def main():
        generator = DynamicGeneratorAsync(model, max_batch_size=2)
        endless, *jobs = (
            DynamicJobAsync(generator, [[token]], count, gen_settings=GREEDY)
            for token, count in [(5, 500), (6, 40), (7, 40), (8, 40)]
        )
        assert (generator.num_active_jobs(), generator.num_pending_jobs()) == (2, 2)
        async for _ in endless:
            await endless.cancel()
        # The last is read first, so the others have to run unread.
        results = [[result async for result in job] for job in reversed(jobs)]
        unread = DynamicJobAsync(generator, [[5]], 500)
        await generator.close()
        assert [result async for result in unread] == []
        assert generator.num_remaining_jobs() == 0 and len(asyncio.all_tasks()) == 1
        return results

    for token, results in zip((8, 7, 6), asyncio.run(main()), strict=True):
        assert [result["stage"] for result in results[:3]] == ["started", "prefill", "streaming"]
        assert text_of(results) == results[-1]["full_completion"] == greedy(model, [token], 40).text


def test_an_async_job_raises_its_error(monkeypatch):
    async def main(model):
        job = DynamicJobAsync(DynamicGeneratorAsync(model), [[5]], 5)
        return [result async for result in job]

    with exlkit.load(GPTQ) as model, pytest.raises(BackendError, match="ZeroDivisionError"):
        monkeypatch.setattr(backend_of(model), "forward", lambda spans: 1 / 0)
        asyncio.run(main(model))
