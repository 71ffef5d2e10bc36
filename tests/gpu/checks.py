"""Ways to place a tiny model on the GPUs, to quantise one, and to check its logits."""

import numpy as np
import reference
import torch
from helpers import backend_of, edit_json, relative_error
from safetensors.numpy import load_file, save_file

import exlkit
from exlkit.backends.protocol import Span
from exlkit.checkpoint.formats.quantized import pack_columns, pack_rows

GIB = 1 << 30
GREEDY = {"temperature": 0, "ignore_eos": True}
ATTENTIONS = ["flash-attn", "torch paged attention", "torch attention"]
TOLERANCE = 0.01
GRAPH_AFTER = 200  # passes of one shape, after which any model replays CUDA graphs
# Room for the five sequences of `errors_every_way`.
FIVE_PAGES = {"context": 256, "cache_tokens": 1280}

_QUANTISED_MODULES = ("_proj", ".w1", ".w2", ".w3", ".c_fc")


def split_in_two(folder, **settings):
    """Return a gpu_split that leaves the first GPU room for exactly one layer."""
    whole = exlkit.inspect(folder, gpu_split=[4], **settings).gpu_plan[0]
    low, high = 0.0, whole.total_bytes / GIB
    for _ in range(24):
        middle = (low + high) / 2
        first = exlkit.inspect(folder, gpu_split=[middle, 4], **settings).gpu_plan[0]
        if first.device == 0 and first.layers == 1 and not first.has_head:
            return [middle, 4]
        low, high = (middle, high) if first.device else (low, middle)
    raise AssertionError("no budget holds one layer")


def spread(folder, **settings):
    """Return the settings with a split over two GPUs, where there are two."""
    split = split_in_two(folder, **settings) if torch.cuda.device_count() > 1 else "auto"
    return settings | {"gpu_split": split}


def rows_every_way(model, ids, **span):
    """Yield a name, logits and their positions, for single tokens, a prompt and batches of 2 to 5.

    It overwrites the first five pages of the cache. Over 32 ids, the prompt goes through cuBLAS.
    """
    backend, count = backend_of(model), len(ids)
    steps = [backend.forward([Span([ids[at]], at, [0], 1, **span)]) for at in range(12)]
    yield "token by token", np.concatenate(steps), list(range(12))
    yield "prompt", backend.forward([Span(ids, 0, [0], count, **span)]), list(range(count))
    for page in range(1, 5):
        backend.copy(0, page, count)
    for size in range(2, 6):
        positions = [count - size - 5 * page for page in range(size)]
        spans = [Span([ids[at]], at, [page], 1, **span) for page, at in enumerate(positions)]
        yield f"batch of {size}", backend.forward(spans), positions


def assert_right_every_way(model, ids, expected, tolerance=TOLERANCE, **span):
    errors = {
        name: round(relative_error(logits, expected[positions]), 4)
        for name, logits, positions in rows_every_way(model, ids, **span)
    }
    print(errors)  # pytest -rP shows it
    assert all(error < tolerance for error in errors.values()), errors


def assert_greedy(model, result, slack=0.05):
    """Each token is the best of a pass over the whole sequence, near ties aside."""
    count = len(result.token_ids)
    scores = model.logits(result.prompt_token_ids + result.token_ids)[-count - 1 : -1]
    assert (scores.max(axis=1) - scores[np.arange(count), result.token_ids]).max() < slack


def build(folder, **config):
    """Save a random float model, and return transformers' form of it."""
    return reference.build(
        folder, **{"max_position_embeddings": 512, "initializer_range": 0.06} | config
    )


def quantize(folder, bits=4, group_size=32, zeros="symmetric", act_order=False, also=()):
    """Round a built model to GPTQ in place, and return transformers' model of the rounded weights.

    `zeros` is "symmetric", "fitted", or "any", which spreads them over the whole range. `also`
    names more modules to round.
    """
    floats, stored = load_file(folder / "model.safetensors"), {}
    rng, top = np.random.default_rng(0), 2**bits - 1
    for name, values in list(floats.items()):
        module = name.removesuffix(".weight")
        if module == name or not module.endswith((*_QUANTISED_MODULES, *also)):
            stored[name] = values
            continue
        weight = values.T.astype(np.float32)
        group_of = np.arange(len(weight)) // group_size
        if act_order:
            rng.shuffle(group_of)
        groups = [weight[group_of == group] for group in range(group_of.max() + 1)]
        low = np.stack([group.min(axis=0) for group in groups]).clip(max=0)
        high = np.stack([group.max(axis=0) for group in groups]).clip(min=0)
        span = 2 * np.maximum(-low, high) if zeros == "symmetric" else high - low
        scales = (span / top + 1e-6).astype(np.float16)
        points = {
            "symmetric": np.full(low.shape, (top + 1) // 2),
            "fitted": np.rint(-low / scales).clip(0, top).astype(int),
            "any": rng.integers(0, top + 1, low.shape),
        }[zeros]
        codes = (np.rint(weight / scales[group_of]) + points[group_of]).clip(0, top)
        rounded = (codes - points[group_of]) * scales[group_of].astype(np.float32)
        floats[name] = np.ascontiguousarray(rounded.T, np.float32)
        stored[f"{module}.qweight"] = pack_columns(codes.astype(np.uint8), bits).view(np.int32)
        stored[f"{module}.qzeros"] = pack_rows(points.astype(np.uint8), bits).view(np.int32)
        stored[f"{module}.scales"] = scales
        stored[f"{module}.g_idx"] = group_of.astype(np.int32)
    save_file(floats, folder / "model.safetensors", {"format": "pt"})
    expected = reference.reload(folder)
    (folder / "model.safetensors").unlink()  # transformers may have mapped it
    save_file(stored, folder / "model.safetensors")
    layout = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "desc_act": act_order}
    layout |= {"bits": bits, "group_size": group_size}
    edit_json(folder / "config.json", quantization_config=layout)
    return expected
