import random
import warnings

import pytest
import torch
from helpers import EXL2, GPTQ, ROOT, record_passes, run_script, wait_until, worker_of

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


def test_stop_conditions_may_be_an_array(model):
    generator = StreamingGenerator(model)
    generator.set_stop_conditions(torch.tensor([5, 6]).numpy())
    assert generator.stop_tokens == {5, 6}


def test_held_text_outlives_a_change_of_stop_conditions(model):
    wanted = greedy(model, begun(model), 40).text
    generator = begun(model, stops=[wanted[:20] + "never"])
    chunks = [generator.stream()[0] for _ in range(5)]
    assert not any(chunks)
    generator.set_stop_conditions(["never"])
    chunks += [generator.stream()[0] for _ in range(35)]
    assert len("".join(chunks)) > 20 and wanted.startswith("".join(chunks))


def test_single_id_never_takes_a_letter_for_the_byte_that_is_spelt_with_it(model):
    assert model.tokenizer.token_bytes(model.tokenizer.token_to_id("é")) == b"\xe9"
    single_id = StreamingGenerator(model).tokenizer.single_id
    assert single_id("é") is None
    assert single_id("Ċ") == single_id("\n") == model.tokenizer.encode("\n")[-1]


def test_the_tokenizer_has_the_defaults_that_exllamav2_documents(exl2_model):
    tokenizer = StreamingGenerator(exl2_model).tokenizer
    with warnings.catch_warnings(action="error"):
        tokenizer.encode(["the", "<b>the</b> ", " the"])
    with pytest.warns(UserWarning, match="pass encode_special_tokens=True"):
        plain = tokenizer.encode("the</s>")
    assert plain.shape[0] == 1 and not {1, 2} & set(plain[0].tolist())
    assert tokenizer.decode(plain) == ["the</s>"] and tokenizer.decode(plain[0]) == "the</s>"
    special = tokenizer.encode("the</s>", add_bos=True, encode_special_tokens=True)
    assert special[0].tolist() == exl2_model.tokenizer.encode("the</s>")


def test_the_tokenizers_other_calls(exl2_model):
    tokenizer = StreamingGenerator(exl2_model).tokenizer
    short, long = (tokenizer.encode(text)[0].tolist() for text in ("a", "the value of"))
    padding = len(long) - len(short)
    ids, offsets = tokenizer.encode(["a", "the value of"], return_offsets=True)
    assert ids.tolist() == [[tokenizer.pad_token_id] * padding + short, long]
    assert offsets.tolist() == [-padding, 0] and tokenizer.decode(ids) == ["a", "the value of"]
    assert tokenizer.cached_encode_str("a").tolist() == [short]

    pieces = tokenizer.get_id_to_piece_list()
    assert "".join(pieces[token] for token in long) == " the value of"
    assert (pieces[2], tokenizer.get_id_to_piece_list(True)[2]) == ("", "</s>")
    assert [tokenizer.single_id(text) for text in ("</s>", " the", "zzzz")] == [2, long[0], None]


def test_return_logits_gives_the_models_rows(model):
    generator = StreamingGenerator(model)
    generator.set_stop_conditions([])
    generator.begin_stream_ex([[5, 6]], Settings(), return_logits=True)
    rows = torch.cat([generator.stream_ex()["logits"] for _ in range(20)], dim=1)[0]
    wanted = model.logits(generator.sequence_ids[0])[1 : 1 + len(rows)]
    assert len(rows) > 15 and rows.tolist() == wanted.tolist()
    _, _, ids, logits = generator.stream()
    assert logits.shape == (ids.shape[1], 512)


def test_generate_simple(model):
    generator = StreamingGenerator(model)
    wanted = model.generate("The", temperature=0, max_tokens=9, ignore_eos=True)
    assert generator.generate_simple("The", Settings.greedy(), 9) == "The" + wanted.text
    stopped = generator.generate_simple(
        ["The"], Settings.greedy(), 9, stop_token=wanted.token_ids[0], completion_only=True
    )
    assert stopped == [""]
    first, second = (generator.generate_simple("The", Settings(), 9, seed=3) for _ in range(2))
    assert first == second


def test_stop_tokens_is_the_set_in_force(model):
    generator = begun(model, stops=[2, "END"])
    assert (generator.stop_tokens, generator.stop_strings) == ({2}, {"END"})
    generator.stop_tokens.update(greedy(model, generator, 1).token_ids)
    assert generator.stream()[1]


def test_an_attribute_that_is_ignored_warns(model):
    generator = StreamingGenerator(model)
    with warnings.catch_warnings(action="error"):
        generator.speculative_ngram = False
    with pytest.warns(UserWarning, match="speculative_ngram has no effect.*ngram_draft"):
        generator.speculative_ngram = True


def test_draft_statistics():
    with exlkit.load(GPTQ, draft_model=GPTQ) as model:
        generator = begun(model)
        generator.reset_sd_stats()
        for _ in range(40):
            generator.stream()
        efficiency, accuracy, total, drafted, accepted = generator.get_sd_stats()
        assert total >= 40 and accuracy == 1 and efficiency == accepted / total > 0.7
        assert drafted == accepted
        generator.stream()
        generator.reset_sd_stats()
        assert generator.get_sd_stats() == (0, 0, 0, 0, 0)


def test_a_loop_computes_each_token_once_without_the_prefix_cache(monkeypatch):
    with exlkit.load(GPTQ, reuse_prefix=False) as model:
        passes = record_passes(model, monkeypatch)
        generator = begun(model)
        for step in range(200):
            generator.stream()
            if step % 40 == 0:  # let the engine pause
                wait_until(lambda: worker_of(model).engine.is_idle)
        assert sum(map(sum, passes)) <= generator.sequence_ids.shape[1] + 32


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
