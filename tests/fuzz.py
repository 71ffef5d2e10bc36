"""Damages checkpoints, calls the extension wrongly and tries random grammars.

Only a clear error may come of it. `make fuzz` runs this under sanitizers:

python tests/fuzz.py [CHECKPOINTS [CALLS [FIRST_SEED [GRAMMARS]]]]
"""

import faulthandler
import json
import logging
import os
import random
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from grammar_fuzz import random_grammar
from helpers import CHECKPOINTS, GPTQ

import exlkit
from exlkit.backends.cpu import _native

MODELS = ["llama-exl2", "llama-gptq4-actorder", "llama-gptq-mixed-old", "qwen2-awq4", "llama-gptq3"]
NUMBERS = [0, 1, -1, 2, 3, 7, 8, 31, 32, 33, 64, 127, 256, 4096, 65535, 2**31 - 1, -(2**31), 2**40]
VALUES = [
    *NUMBERS,
    None,
    True,
    "",
    "x",
    "\ud800",
    "gptq_v2",
    "F32",
    "I16",
    "yarn",
    [],
    {},
    [[]],
    [-1],
]
VALUES += [0.5, 1e-300, 1e300, float("nan"), float("inf"), {"type": 1}, 10**400]
ADDED_KEYS = [
    *(
        "head_dim",
        "sliding_window",
        "layer_types",
        "rope_scaling",
        "partial_rotary_factor",
        "factor",
    ),
    *(
        "text_config",
        "chat_template",
        "added_tokens_decoder",
        "temperature",
        "rope_type",
        "bos_token",
    ),
]
SMALL_TENSORS = ("g_idx", "q_groups", "q_invperm", "q_scale_max", "qzeros", "scales")


def mutate_json(rng, value):
    """Changes, removes or adds one value somewhere inside."""
    holder = value
    while True:
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        key = rng.choice(keys)
        if not (isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.85):
            break
        holder = holder[key]
    roll = rng.random()
    if roll < 0.15:
        del holder[key]
    elif roll < 0.3 and isinstance(holder, dict):
        holder[rng.choice(ADDED_KEYS)] = rng.choice(VALUES)
    elif roll < 0.55 and type(holder[key]) is int:
        holder[key] = rng.choice(
            [holder[key] + 1, holder[key] - 2, holder[key] * 2, holder[key] // 2]
        )
    else:
        holder[key] = rng.choice(VALUES)
    return json.dumps(value).encode()


def mutate_file(rng, name, data):
    if rng.random() < 0.08 or not name.endswith((".json", ".safetensors")):
        data, reach = bytearray(data), min(len(data), 9000)
        for _ in range(rng.randint(1, 4)):
            data[rng.randrange(reach)] = rng.randrange(256)
        return bytes(data[: rng.choice([None, None, rng.randrange(len(data))])])
    if name.endswith(".json"):
        return mutate_json(rng, json.loads(data))
    start = 8 + int.from_bytes(data[:8], "little")
    header, body = json.loads(data[8:start]), bytearray(data[start:])
    if rng.random() < 0.4:
        text = mutate_json(rng, header)
        return len(text).to_bytes(8, "little") + text + body
    entry = header[rng.choice([key for key in header if key.endswith(SMALL_TENSORS)])]
    size, (first, end) = 4 if entry["dtype"] == "I32" else 2, entry["data_offsets"]
    for _ in range(rng.choice([1, 1, 2, 30])):
        at = rng.randrange(first, end, size)
        body[at : at + size] = (rng.choice(NUMBERS) % 256**size).to_bytes(size, "little")
    return data[:start] + body


def damaged_checkpoint(seed, scratch):
    rng = random.Random(seed)
    folder = scratch / rng.choice(MODELS)
    if not folder.exists():
        shutil.copytree(CHECKPOINTS / f"tiny-{folder.name}", folder)
    paths = sorted(folder.iterdir())
    weights = [
        6 if one.suffix == ".safetensors" else 4 if one.name == "config.json" else 1
        for one in paths
    ]
    (path,) = rng.choices(paths, weights)
    original = path.read_bytes()
    path.write_bytes(mutate_file(rng, path.name, original))
    try:
        if seed % 8 == 0:
            exlkit.inspect(folder, gpu_split=[8])
        with exlkit.load(folder, backend="cpu", threads=1) as model:
            prompt = [{"role": "user", "content": "é"}] if model.info.chat_template else "the é"
            model.generate(prompt, max_tokens=2, seed=0)
    except exlkit.ExlkitError:
        return "refused"
    finally:
        path.write_bytes(original)
    return "ran"


def wrong_calls(seed, runtimes):
    """A sound sequence of calls, in which each argument is now and then replaced."""
    rng = random.Random(seed)
    runtime, chance = rng.choice(runtimes), rng.choice([0.01, 0.03, 0.1])

    def odd(value):
        if rng.random() > chance:
            return value
        if not isinstance(value, np.ndarray):
            # Sizes that are merely large are allowed to take memory, so they are not tried.
            return rng.choice([n for n in NUMBERS if not 256 < n < 2**31 - 1])
        if rng.random() < 0.4:
            return rng.choice([value[:-1], value[..., :-1], value[:0], value[None], value.T])
        value = value.copy()
        with np.errstate(over="ignore"):
            number = np.array(rng.choice(NUMBERS)).astype(value.dtype)
        value.flat[rng.randrange(value.size)] = number
        return value

    bits, sizes = rng.choice([2, 3, 4, 5, 6, 8]), [rng.choice([1, 20, 32, 64]) for _ in range(2)]
    inputs, outputs = sum(sizes), 2 * rng.randint(1, 20)
    arrays = [
        np.full((inputs * bits // 32 + 1, outputs), 0x9E3779B9, np.uint32),
        np.arange(inputs, dtype=np.int64) * bits,
        np.arange(inputs, dtype=np.int32)[::-1].copy(),
        np.full(2, bits, np.int32),
        np.array(sizes, np.int32),
    ]
    ones = np.ones((2, outputs), np.uint8)
    if rng.random() < 0.5:  # scales and zero points, as in GPTQ
        arrays += [np.full((2, outputs), 0x2E00, np.uint16), ones, None]
    else:  # tables of scales and the codes that index them, as in EXL2
        arrays += [np.full((2, 16), 0x2E00, np.uint16), None, ones]
    tokens, start = rng.randint(1, 40), rng.randint(0, 80)
    rows = np.linspace(-9, 9, tokens * inputs, dtype=np.float32).reshape(tokens, inputs)
    try:
        fields = (*arrays, outputs, np.ones(outputs, np.float32))
        others = [tuple(map(odd, fields))] * rng.randint(0, 1)
        packed = runtime.quantized_matrices([*others, tuple(map(odd, fields))])[-1]
        floats = np.ones((outputs, inputs), rng.choice([np.float16, np.float32, np.uint16]))
        plain = runtime.float_matrix(odd(floats), rng.random() < 0.5, None)
        runtime.multiply(rng.choice([packed, plain]), odd(rows))
        shape = map(odd, (40, 2, 1, 1, 1, outputs))
        program = _native.Program(runtime, *shape, odd(rng.choice([8, 16])))
        source, q, k, out = (program.add_buffer(odd(n)) for n in (inputs, *[outputs] * 3))
        gain = [1.0] * min(odd(inputs), 999)
        program.add_norm(odd(source), odd(source), gain, gain, odd(inputs), 1e-5, True)
        program.add_linear(odd(source), [(packed, odd(q)), (plain, odd(k))], 1, rng.random() < 0.5)
        rope = program.add_rope([1.0] * min(odd(1), 99), 1.0, rng.random() < 0.5)
        program.add_attention(*map(odd, (0, q, k, k, out)), 1.0, odd(9), odd(rope), 5.0)
        silu = _native.Activation.SILU
        program.add_activated(odd(source), odd(q), packed, plain, silu)
        down = runtime.float_matrix(odd(np.ones((inputs, outputs), np.float32)), False, None)
        square = runtime.float_matrix(odd(np.ones((outputs, outputs), np.float32)), False, None)
        packed.set_update(odd(0), plain, square, 0.5)
        experts = [(packed, plain, down, silu)] * min(odd(outputs), 999)
        program.add_experts(odd(source), odd(source), plain, experts, odd(1), True, None, 1.0)
        program.add_soft_cap(odd(out), 30.0)
        program.add_keep_wanted([odd(out)])
        program.set_output(odd(out))
        positions = rng.choice([None, odd(np.zeros((tokens, 1), np.int32))])
        span = (odd(tokens), odd(start), odd(1), [odd(1), odd(0)], odd(0))
        program.run(odd(rows), [span], positions)
        program.copy(odd(0), odd(1))
    except (ValueError, TypeError):
        return "refused"
    return "ran"


def run(checkpoints, calls, first_seed=0, grammars=0):
    """A seed that takes a minute is a hang, and ends the process with its stack."""
    outcomes = Counter()
    runtimes = [_native.Runtime(2, isa) for isa in _native.instruction_sets()]
    with (
        tempfile.TemporaryDirectory() as scratch,
        exlkit.load(GPTQ, backend="cpu", threads=1) as model,
    ):
        for trial, count, resource in (
            (damaged_checkpoint, checkpoints, Path(scratch)),
            (wrong_calls, calls, runtimes),
            (random_grammar, grammars, model),
        ):
            for seed in range(first_seed, first_seed + count):
                faulthandler.dump_traceback_later(60, exit=True, file=sys.__stderr__)
                try:
                    outcomes[f"{trial.__name__} {trial(seed, resource)}"] += 1
                except Exception as error:
                    outcomes["FAULTS"] += 1
                    logging.exception("%s, seed %d: %r", trial.__name__, seed, error)
    faulthandler.cancel_dump_traceback_later()
    return outcomes


if __name__ == "__main__":
    # The process that tries grammars limits its address space, in which ASan cannot run.
    os.environ.pop("LD_PRELOAD", None)
    numbers = [int(word) for word in sys.argv[1:]]
    found = run(*numbers, *[10_000, 20_000, 0, 2000][len(numbers) :])
    print(_native.__file__, dict(found))
    sys.exit(bool(found["FAULTS"]))
