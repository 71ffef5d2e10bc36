"""Each kind of attention, the quantised caches, and what a pass costs."""

import pytest
import reference
import torch
from checks import ATTENTIONS, GREEDY, assert_greedy, build, quantize, spread
from helpers import EXL2, GPTQ, backend_of, copy_of, edit_json, random_ids, relative_error

from exlkit.backends.protocol import Span

# Calls that queue no work on a GPU.
VIEWS = {"view", "flatten", "__getitem__", "contiguous", "narrow", "size", "__len__", "__get__"}


@pytest.fixture
def sliding(tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    mistral = {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
    edit_json(folder / "config.json", sliding_window=40, **mistral)
    return folder


@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize("kind", ["plain", "sliding", "capped"])
def test_any_spans_on_scattered_pages(kind, attention, load, use_attention, tmp_path, monkeypatch):
    use_attention(attention)
    monkeypatch.setattr("exlkit.backends.exllama.attention.MAX_SCORES", 100_000)
    monkeypatch.setattr("exlkit.backends.exllama.attention.MAX_GATHERED_KEYS", 600)
    capped = {"model_type": "gemma2", "head_dim": 32, "attn_logit_softcapping": 2.0}
    configs = {
        "plain": {},
        "sliding": {"model_type": "mistral", "sliding_window": 40},
        "capped": capped | {"sliding_window": 40, "query_pre_attn_scalar": 8},
    }
    expected_model = build(tmp_path, **configs[kind])
    sequences = [random_ids(420, seed=1), random_ids(420, seed=2)]
    expected = [reference.logits(expected_model, ids) for ids in sequences]
    with load(tmp_path, **spread(tmp_path, context=512, cache_tokens=1536)) as model:
        backend, tables, done = backend_of(model), [[5, 1], [2, 3]], [0, 0]
        # For each sequence, the tokens to compute and the logits to return.
        steps = [
            [(254, 0), (9, 1)],
            [(1, 1), (1, 1)],
            [(4, 1), (4, 3)],
            [(1, 1), (3, 3)],
            [(150, 140), (300, 1)],
            [(1, 1), (1, 1)],
        ]
        for step in steps:
            spans, rows = [], []
            for index, (count, logits) in enumerate(step):
                start, done[index] = done[index], done[index] + count
                tokens = sequences[index][start : done[index]]
                spans.append(Span(tokens, start, tables[index], logits))
                rows += list(expected[index][done[index] - logits : done[index]])
            for found, row in zip(backend.forward(spans), rows, strict=True):
                assert relative_error(found, row) < 0.015
        backend.copy(1, 4, 100)
        (found,) = backend.forward([Span(sequences[0][356:357], 356, [5, 4], 1)])
        assert relative_error(found, expected[0][356]) < 0.015


@pytest.mark.parametrize(
    ("has_flash", "capability", "chosen"),
    [(True, 8, "flash-attn"), (False, 8, "torch paged attention"), (True, 7, "torch attention")],
)
def test_the_best_attention_that_the_cards_can_run(
    has_flash, capability, chosen, load, use_attention, pretend, monkeypatch
):
    use_attention("flash-attn" if has_flash else "torch paged attention")
    monkeypatch.setattr(pretend.devices, "capability", [capability] * 2)
    with load(GPTQ) as model:
        assert f", {chosen}," in model.backend
        assert_greedy(model, model.generate([5, 6], max_tokens=2, **GREEDY))


@pytest.mark.parametrize("fault", ["raises", "is wrong"])
def test_a_faulty_paged_kernel_in_torch_is_not_used(
    fault, load, use_attention, pretend, monkeypatch
):
    def faulty(*arguments, block_table, num_splits, **keywords):
        if fault == "raises":
            raise RuntimeError("USE_FLASH_ATTENTION was not enabled for build.")
        return pretend.flash.varlen_attn(
            *arguments, block_table=block_table * 0, num_splits=num_splits, **keywords
        )

    use_attention("torch paged attention")
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", faulty)
    with load(GPTQ) as model:
        assert ", torch attention," in model.backend


def test_a_window_is_passed_only_when_it_hides_a_key(sliding, load, use_attention, pretend):
    use_attention("flash-attn")
    with load(sliding) as model:
        for start, window in ((39, (-1, -1)), (40, (39, 0))):
            pretend.flash.calls.clear()
            backend_of(model).forward([Span([5], start, [0], 1)])
            assert pretend.flash.calls == [window] * 2


def count_calls(pretend, model, spans):
    pretend.devices.calls.clear()
    backend_of(model).forward(spans)
    return pretend.devices.calls


@pytest.mark.parametrize(("length", "copies"), [(1, 0), (64, 0), (65, 4)])
def test_flash_attn_adds_keys_to_the_cache_only_if_one_block_holds_each_span(
    length, copies, load, use_attention, pretend
):
    use_attention("flash-attn")
    with load(GPTQ, context=256, cache_tokens=512) as model:
        spans = [Span([5] * length, 3, [0], 1), Span([5], 3, [1], 1)]
        assert count_calls(pretend, model, spans)["index_copy_"] == copies


def test_by_default_a_layer_attends_in_one_call_and_copies_no_keys(load, use_attention, pretend):
    use_attention("torch paged attention")
    with load(GPTQ, context=8192, cache_tokens=16384) as model:
        falling = list(range(63, 31, -1))
        spans = [Span([5], 8000, falling, 1), Span([5] * 3, 300, [1, 0], 3)]
        backend_of(model).forward(spans)  # the first pass claims all the working memory
        pretend.devices.peak[0] = held = pretend.devices.allocated[0]
        calls = count_calls(pretend, model, spans)
        assert calls["varlen_attn"] == 2 and not calls["scaled_dot_product_attention"]
        assert pretend.devices.peak[0] - held < 8000 * 64 * 2 / 10  # a tenth of one layer's keys


@pytest.mark.parametrize(("has_window", "masks"), [(False, 0), (True, 1)])
def test_on_older_cards_a_chunk_takes_one_call_a_layer_and_at_most_one_mask(
    has_window, masks, sliding, load, use_attention, pretend
):
    use_attention("torch attention")
    with load(sliding if has_window else GPTQ, context=32768) as model:
        calls = count_calls(pretend, model, [Span([5] * 300, 32000, range(128), 1)])
        assert (calls["scaled_dot_product_attention"], calls["masked_fill_"]) == (2, masks)


def test_any_mix_of_spans_reads_the_weights_once(load, pretend):
    """Drafts of different lengths, a prompt, and more logits than the head takes at once."""
    lengths = [1, 2, 5, 300]
    spans = [Span([5] * n, 0, [page, 4], n) for page, n in enumerate(lengths)]
    with load(GPTQ, context=512, cache_tokens=1280) as model:
        assert count_calls(pretend, model, spans)["q_mlp_forward_"] == 2


def test_prompts_are_not_cut_into_short_chunks(load, pretend, monkeypatch):
    """However slow a pass seems, since each one dequantises all the weights."""
    monkeypatch.setattr("exlkit.generation.engine.STEP_SECONDS", 1e-9)
    with load(GPTQ, context=2048) as model:
        pretend.devices.calls.clear()
        model.generate(random_ids(1100), max_tokens=1)
        assert pretend.devices.calls["q_mlp_forward_"] == 2 * 2


def test_a_steps_logits_arrive_in_pinned_memory(load, pretend):
    with load(GPTQ) as model:
        logits = backend_of(model).forward([Span([5], 0, [0], 1)])
        assert logits.ctypes.data in [storage.data_ptr() for storage in pretend.devices.pinned]
        assert not pretend.devices.unsynchronised


@pytest.mark.quick
def test_a_decode_step_queues_no_more_than_exllamav2_does(
    load, use_attention, pretend, real_kernels, tmp_path
):
    import exllamav2
    from exllamav2.attn_params import PagedParams

    def work(calls):
        return sum(count for name, count in calls.items() if name not in VIEWS)

    def own_work(folder):
        with load(folder, context=256, cache_tokens=512) as model:
            return work(count_calls(pretend, model, [Span([5], 3, [page], 1) for page in (0, 1)]))

    def exllamav2_work(folder):
        model = exllamav2.ExLlamaV2(exllamav2.ExLlamaV2Config(str(folder)))
        model.load()
        cache = exllamav2.ExLlamaV2Cache(model, max_seq_len=512)
        pages, starts = torch.tensor([[0], [1]]).int(), torch.tensor([3, 3]).int()
        pretend.devices.calls.clear()
        with torch.inference_mode():
            parameters = PagedParams(2, pages, starts, 3, 256, 1)
            model.forward_chunk(torch.tensor([[5], [5]]), cache=cache, attn_params=parameters)
        model.unload()
        return work(pretend.devices.calls)

    use_attention("flash-attn")
    build(tmp_path)
    quantize(tmp_path)
    assert 0 < own_work(tmp_path) <= exllamav2_work(tmp_path)


@pytest.mark.parametrize(
    ("bits", "tolerance"), [(8, 0.015), (6, 0.1), pytest.param(4, 0.15, marks=pytest.mark.quick)]
)
def test_a_quantised_cache(bits, tolerance, load, real_kernels):
    ids = random_ids(270)
    expected = reference.logits(reference.with_decoded_weights(EXL2), ids)
    with load(EXL2, **spread(EXL2, cache_bits=bits, cache_tokens=1024)) as model:
        forward = backend_of(model).forward
        forward([Span(ids[:250], 0, [2], 0), Span(ids[:7], 0, [1], 0)])
        found = forward([Span(ids[250:], 250, [2, 0], 20), Span(ids[7:8], 7, [1], 1)])
        error = relative_error(found, expected[[*range(250, 270), 7]])
        assert tolerance / 10 < error < tolerance  # an FP16 cache would do better still
        results = model.generate_many([ids[:30], ids[:20]], max_tokens=3, **GREEDY)
        for result in results:
            assert_greedy(model, result, slack=10 * tolerance)


@pytest.mark.parametrize(
    ("heads", "dim"), [pytest.param(1, 32, marks=pytest.mark.quick), (3, 32), (1, 96), (2, 64)]
)
def test_a_quantised_cache_reuses_a_prefix_of_odd_length(heads, dim, load, real_kernels, tmp_path):
    """The kernels mix runs of 64 values, which can span two tokens."""
    shape = {"num_attention_heads": 4 * heads, "num_key_value_heads": heads, "head_dim": dim}
    ids = random_ids(12)
    expected = reference.logits(build(tmp_path, hidden_size=192, **shape), [*ids[:3], 7])
    with load(tmp_path, context=256, cache_tokens=512, cache_bits=8) as model:
        backend = backend_of(model)
        backend.forward([Span(ids, 0, [0], 0)])
        backend.copy(0, 1, 3)
        assert relative_error(backend.forward([Span([7], 3, [1], 1)]), expected[3:]) < 0.02
