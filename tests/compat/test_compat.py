import random
import warnings

import pytest
import torch
from helpers import EXL2, GPTQ, ROOT, run_script

import exlkit
from exlkit import ExlkitError
from exlkit.compat import Settings, StreamingGenerator

pytestmark = pytest.mark.filterwarnings("ignore:These stop conditions")


def begun(model, settings=None, stops=(), prompt="The value"):
    generator = StreamingGenerator(model)
    generator.set_stop_conditions(stops)
    generator.begin_stream(generator.tokenizer.encode(prompt), settings or Settings.greedy())
    return generator


def greedy(model, generator, count, **options):
    prompt = generator.sequence_ids[0].tolist()
    return model.generate(prompt, temperature=0, max_tokens=count, ignore_eos=True, **options)


def test_a_loop_gives_what_generate_gives(model):
    generator = begun(model)
    wanted, text, ids = greedy(model, generator, 100), "", torch.empty((1, 0), dtype=torch.long)
    for _ in range(100):
        chunk, eos, chunk_ids = generator.stream()
        assert not eos
        text, ids = text + chunk, torch.cat([ids, chunk_ids], dim=-1)
    assert generator.sequence_ids[0].tolist() == wanted.prompt_token_ids + wanted.token_ids
    assert ids.shape[-1] > 95 and ids[0].tolist() == wanted.token_ids[: ids.shape[-1]]
    assert len(text) > 50 and wanted.text.startswith(text)


def test_an_abandoned_loop_leaves_the_engine_idle(model):
    generator = begun(model)
    generator.stream()
    model.generate([5], max_tokens=100, ignore_eos=True)
    assert model._worker.engine.is_idle


def test_stops_end_the_reply_and_their_ids_are_dropped(model):
    whole = greedy(model, begun(model), 30)
    for stop, text in [(whole.text[8:14], whole.text[:8]), (whole.token_ids[0], "")]:
        generator, steps = begun(model, stops=[stop]), []
        while not steps or not steps[-1]["eos"]:
            steps.append(generator.stream_ex())
        assert "".join(step["chunk"] for step in steps) == text
        assert steps[-1]["chunk_token_ids"].shape == (1, 0)


def test_eos_stops_by_default_and_a_list_without_it_warns_once(model):
    generator, settings = StreamingGenerator(model), Settings()
    settings.allow_tokens(generator.tokenizer, ["<|im_end|>"])
    generator.begin_stream(torch.tensor([[5]]), settings)
    assert generator.stream()[:2] == ("", True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for stops in ([generator.tokenizer.eos_token_id], ["<|im_end|>"], ["a"], ["b"]):
            generator.set_stop_conditions(stops)
    assert len(caught) == 1 and "EOS" in str(caught[0].message)
    generator.begin_stream_ex(torch.tensor([[5]]), settings, decode_special_tokens=True)
    assert generator.stream()[:2] == ("<|im_end|>", False)


def test_bans_and_changed_settings_apply_from_the_next_token(model):
    generator = begun(model, settings := Settings.greedy())
    (best,) = greedy(model, generator, 1).token_ids
    generator.stream_ex(ban_tokens=[best])
    assert generator.sequence_ids[0, -1] != best
    (best,) = greedy(model, generator, 1).token_ids
    generator.stream_ex()
    assert generator.sequence_ids[0, -1] == best
    (best,) = greedy(model, generator, 1).token_ids
    settings.disallow_tokens(generator.tokenizer, [best])
    generator.stream()
    assert generator.sequence_ids[0, -1] != best


def test_penalties_count_the_prompt_as_exllamav2s_do(model):
    generator = begun(model, Settings.greedy(token_presence_penalty=50.0), prompt="a b c d e f g")
    for _ in range(150):
        generator.stream()
    prompt_length, ids = generator.tokenizer.num_tokens("a b c d e f g"), generator.sequence_ids[0]
    assert len(set(ids.tolist())) == len(set(ids[:prompt_length].tolist())) + 150


def test_healing_banned_strings_and_probabilities(exl2_model):
    generator = StreamingGenerator(exl2_model)
    generator.set_stop_conditions([])
    ids = generator.tokenizer.encode("the val")
    options = {"token_healing": True, "banned_strings": ["e", "in"]}
    wanted = exl2_model.generate(ids[0], temperature=0, max_tokens=50, ignore_eos=True, **options)
    generator.begin_stream_ex(ids, Settings.greedy(), **options)
    text = "".join(generator.stream()[0] for _ in range(50))
    assert wanted.text.startswith(text) and len(text) > 30
    assert generator.sequence_ids[0].tolist() == wanted.prompt_token_ids + wanted.token_ids

    settings = Settings(top_k=2, top_p=0, temperature=1, token_repetition_penalty=1, typical=0.999)
    settings.disallow_tokens(generator.tokenizer, range(259))  # whole characters only
    generator.begin_stream_ex(ids, settings, return_probabilities=True, return_top_tokens=3)
    step = generator.stream_ex()
    best = torch.tensor(exl2_model.logits(ids[0])[-1, 259:]).topk(2)
    assert step["top_tokens"][0, 0, :2].tolist() == (best.indices + 259).tolist()
    assert step["top_probs"][0, 0].tolist() == pytest.approx(
        [*best.values.softmax(0).tolist(), 0], 1e-4
    )
    chosen = step["top_probs"][step["top_tokens"] == generator.sequence_ids[0, -1]]
    assert step["probs"].tolist() == [pytest.approx(chosen.tolist(), 1e-5)]


def test_random_seed_makes_a_run_repeatable(model):
    def run(seed):
        random.seed(seed)
        generator = begun(model, Settings())
        return [generator.stream()[0] for _ in range(40)]

    assert run(1) == run(1) != run(2)


def test_the_tokenizer_has_exllamav2s_defaults(exl2_model):
    tokenizer = StreamingGenerator(exl2_model).tokenizer
    plain = tokenizer.encode("the</s>")
    assert plain.shape[0] == 1 and not {1, 2} & set(plain[0].tolist())
    assert tokenizer.decode(plain) == ["the</s>"] and tokenizer.decode(plain[0]) == "the</s>"
    special = tokenizer.encode("the</s>", add_bos=True, encode_special_tokens=True)
    assert special[0].tolist() == exl2_model.tokenizer.encode("the</s>")


@pytest.mark.parametrize("setting", [{"mirostat": True}, {"tfs": 0.9}, {"temprature": 1}])
def test_a_setting_that_is_not_implemented_raises(model, setting):
    settings = Settings()
    vars(settings).update(setting)
    with pytest.raises(ExlkitError, match=next(iter(setting))):
        begun(model, settings)


def test_misuse_is_named():
    with exlkit.load(GPTQ, context=4) as model:
        generator = StreamingGenerator(model)
        with pytest.raises(ExlkitError, match="begin_stream first"):
            generator.stream()
        with pytest.raises(ExlkitError, match=r"shape \(2, 1\)"):
            generator.begin_stream(torch.tensor([[1], [2]]), Settings())
        with pytest.raises(ExlkitError, match="loras"):
            generator.begin_stream([[1]], Settings(), loras=[object()])
        generator.begin_stream([[5, 6, 7]], Settings(), loras=None)
        generator.stream()
        assert generator.full()
        with pytest.raises(ExlkitError, match="context of 4"):
            generator.stream()


def test_the_ported_example_runs_without_torch():
    assert "tokens/s" in run_script(ROOT / "examples/exllamav2_port.py", EXL2)
