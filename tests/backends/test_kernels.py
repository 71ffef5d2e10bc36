"""Each instruction set against NumPy and against the portable kernels."""

import dataclasses

import numpy as np
import pytest
from helpers import relative_error

from exlkit.backends.cpu import _native
from exlkit.backends.cpu.decoder import pack
from exlkit.backends.cpu.machine import default_threads
from exlkit.checkpoint.formats.quantized import QuantizedWeight, pack_columns
from exlkit.checkpoint.tensors import to_float32

WIDTHS = (2, 3, 4, 5, 6, 8)
PORTABLE = _native.Runtime(1, "portable")


@pytest.fixture(scope="module", params=_native.instruction_sets())
def runtime(request):
    return _native.Runtime(3, request.param)


def weight_of(rng, groups, outputs, fill=None, symmetric=False):
    """`groups` is a list of (bits, size). Returns the weight, and its matrix worked out here."""
    words, offsets, rows = [], [], []
    scales = rng.uniform(-0.02, 0.02, (len(groups), outputs)).astype(np.float16)
    zeros = np.array([rng.integers(0, 2**bits, outputs) for bits, _ in groups], np.uint8)
    for (bits, size), scale, zero in zip(groups, scales, zeros, strict=True):
        codes = rng.integers(0, 2**bits, (size, outputs))
        if fill is not None:
            codes[:] = fill % 2**bits
        offsets += [32 * sum(map(len, words)) + index * bits for index in range(size)]
        words.append(pack_columns(codes, bits))
        rows.append((codes - (2 ** (bits - 1) if symmetric else zero)) * scale.astype(np.float64))
    inputs = rng.permutation(len(offsets)).astype(np.int32)
    weight = QuantizedWeight(
        outputs=outputs,
        words=np.concatenate(words),
        inputs=inputs,
        offsets=np.array(offsets, np.int64),
        group_bits=np.array([bits for bits, _ in groups], np.int32),
        group_sizes=np.array([size for _, size in groups], np.int32),
        scales=scales,
        zeros=None if symmetric else zeros,
    )
    return weight, np.concatenate(rows)[np.argsort(inputs)]


def multiply(runtime, weight, rows, **options):
    return runtime.multiply(pack(runtime, weight, **options), np.asarray(rows, np.float32))


def test_mixed_widths_and_odd_shapes(runtime):
    rng = np.random.default_rng(0)
    for trial in range(60):
        sizes = rng.choice([1, 16, 31, 32, 33, 64, 96, 128], rng.integers(1, 6))
        groups = [(int(rng.choice(WIDTHS)), int(size)) for size in sizes]
        weight, matrix = weight_of(rng, groups, int(rng.integers(8, 70)), symmetric=trial % 2)
        rows = rng.normal(size=(rng.choice([1, 2, 5, 32, 33, 70]), len(matrix)))
        bias = rng.normal(0, 0.01, weight.outputs).astype(np.float32)
        found = multiply(runtime, weight, rows, bias=bias)
        assert relative_error(found, rows @ matrix + bias) < 0.012
        assert relative_error(found, multiply(PORTABLE, weight, rows, bias=bias)) < 1e-5
        assert np.array_equal(found[-1:], multiply(runtime, weight, rows[-1:], bias=bias))


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("fill", [0, -1, None])
def test_extreme_values_do_not_overflow(runtime, bits, fill):
    """Activations of ±1 round exactly to ±127, so nothing but float32 rounding is left."""
    rng = np.random.default_rng(bits)
    weight, matrix = weight_of(rng, [(bits, 128)] * 2, 32, fill)
    rows = np.stack([np.ones(256), -np.ones(256), rng.choice([-1, 1], 256)])
    for count in (1, 3):
        assert relative_error(multiply(runtime, weight, rows[:count]), rows[:count] @ matrix) < 1e-5


@pytest.mark.parametrize("bits", WIDTHS)
def test_an_outlier_does_not_flatten_its_neighbours(runtime, bits):
    rng = np.random.default_rng(0)
    weight, matrix = weight_of(rng, [(bits, 64)] * 4, 16)
    rows = rng.normal(size=(3, 256))
    rows[:2, 70] = 1000
    outlier = np.outer(rows[:, 70], matrix[70])
    assert relative_error(multiply(runtime, weight, rows) - outlier, rows @ matrix - outlier) < 0.03


@pytest.mark.parametrize("value", [0, 1e-38, 1e30, np.inf, np.nan])
def test_strange_activations(runtime, value):
    weight, matrix = weight_of(np.random.default_rng(0), [(4, 64)], 16)
    rows = np.zeros((2, 64))
    rows[0, 40], rows[1] = value, 1
    found = multiply(runtime, weight, rows)
    assert relative_error(found[1], matrix.sum(axis=0)) < 1e-5
    if np.isfinite(value):
        np.testing.assert_allclose(found[0], value * matrix[40], atol=1e-6 * value + 1e-30)
    else:
        assert np.isnan(found[0]).all()


@pytest.mark.parametrize("kind", ["float16", "bfloat16", "float32"])
def test_float_matrices(runtime, kind):
    rng = np.random.default_rng(0)
    for count in (*range(1, 15), 40):
        values = rng.normal(size=rng.integers(8, 80, 2)).astype(np.float32)
        stored = (values.view(np.uint32) >> 16).astype(np.uint16)
        stored = stored if kind == "bfloat16" else values.astype(kind)
        rows = rng.normal(size=(count, values.shape[1]))
        wanted = rows @ to_float32(stored).T
        found = multiply(runtime, stored, rows)
        assert relative_error(found, wanted) < 1e-6
        assert np.array_equal(found[-1:], multiply(runtime, stored, rows[-1:]))
        assert relative_error(multiply(runtime, stored, rows, as_int8=True), wanted) < 0.015


def test_every_half_float_is_read_exactly(runtime):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    found = multiply(runtime, halves[:, None], [[1]])[0]
    assert np.array_equal(found, halves.astype(np.float32), equal_nan=True)


def attend(runtime, rows, heads, kv_heads, dim, window=0, chunk=256):
    """Runs attention alone, without RoPE. Rows are queries, keys and values side by side."""
    program = _native.Program(runtime, 256, 4, 1, heads, kv_heads, dim, [], 1.0)
    widths = [heads * dim, kv_heads * dim, kv_heads * dim]
    source, *parts, target = map(program.add_buffer, [sum(widths), *widths, heads * dim])
    selectors = np.split(np.eye(sum(widths), dtype=np.float32), np.cumsum(widths)[:2])
    matrices = [pack(runtime, selector) for selector in selectors]
    program.add_linear(source, list(zip(matrices, parts, strict=True)))
    program.add_attention(0, window, *parts, target)
    program.add_keep_wanted([target])
    pieces = [(start, rows[start : start + chunk]) for start in range(0, len(rows), chunk)]
    return np.concatenate(
        [program.run(part, [(len(part), at, len(part), [2, 0, 3])]) for at, part in pieces]
    )


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "size"),
    [(4, 2, 32, 0, 1), (7, 1, 24, 70, 1), (2, 2, 6, 1, 1e-5), (50, 1, 4, 9, 1), (3, 1, 64, 0, 30)],
)
def test_attention(runtime, heads, kv_heads, dim, window, size):
    rows = np.random.default_rng(0).normal(0, size, (150, (heads + 2 * kv_heads) * dim))
    rows = rows.astype(np.float32)
    queries = rows[:, : heads * dim].reshape(150, heads, dim).astype(np.float64)
    cached = rows[:, heads * dim :].astype(np.float16).reshape(150, 2, kv_heads, dim)
    keys, values = np.repeat(cached, heads // kv_heads, axis=2).transpose(1, 0, 2, 3)
    scores = np.einsum("qhd,khd->hqk", queries, keys) / np.sqrt(dim)
    behind = np.subtract.outer(range(150), range(150))
    scores[:, (behind < 0) | (behind >= (window or 150))] = -np.inf
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    wanted = np.einsum("hqk,khd->qhd", weights / weights.sum(axis=2, keepdims=True), values)

    found = attend(runtime, rows, heads, kv_heads, dim, window)
    assert relative_error(found, wanted.reshape(150, -1)) < 1e-4
    assert relative_error(found, attend(PORTABLE, rows, heads, kv_heads, dim, window)) < 1e-4
    for chunk in (1, 37):
        assert np.array_equal(found, attend(runtime, rows, heads, kv_heads, dim, window, chunk))


def test_norm_and_activation(runtime):
    rows = np.random.default_rng(0).normal(size=(5, 26)).astype(np.float32)
    gain = np.linspace(-150, 150, 13)
    program = _native.Program(runtime, 8, 1, 1, 1, 1, 2, [], 1.0)
    source, target = program.add_buffer(26), program.add_buffer(26)
    program.add_rms_norm(source, target, gain.tolist(), 0.1)
    program.add_gated_silu(target, source)
    program.add_keep_wanted([target])
    heads = rows.reshape(5, 2, 13).astype(np.float64)
    gate = (heads / np.sqrt((heads**2).mean(axis=2, keepdims=True) + 0.1) * gain).reshape(5, 26)
    wanted = gate / (1 + np.exp(-gate)) * rows
    found = program.run(rows, [(2, 0, 1, [0]), (3, 2, 2, [0])])
    np.testing.assert_allclose(found, wanted[[1, 3, 4]], rtol=1e-4, atol=1e-30)


@pytest.mark.parametrize(
    ("field", "value"),
    [("inputs", 64), ("inputs", -1), ("offsets", 256), ("group_bits", 7), ("group_sizes", 65)],
)
def test_the_extension_checks_a_matrix(field, value):
    weight, _ = weight_of(np.random.default_rng(0), [(4, 64)], 16)
    damaged = getattr(weight, field).copy()
    damaged[0] = value
    with pytest.raises(ValueError):
        pack(PORTABLE, dataclasses.replace(weight, **{field: damaged}))


@pytest.mark.parametrize(
    "span", [(1, 64, 0, [0]), (1, 0, 0, [1]), (1, -1, 0, [0]), (1, 0, 2, [0]), (2, 0, 0, [0])]
)
def test_the_extension_checks_a_span(span):
    program = _native.Program(PORTABLE, 8, 1, 1, 1, 1, 2, [], 1.0)
    program.add_keep_wanted([program.add_buffer(4)])
    with pytest.raises(ValueError):
        program.run(np.zeros((1, 4), np.float32), [span])


def test_threads_follow_cores_and_quota(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    for cpu in range(8):
        topology = tmp_path / f"devices/system/cpu/cpu{cpu}/topology"
        topology.mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    assert default_threads(tmp_path) == 4
    (tmp_path / "fs/cgroup").mkdir(parents=True)
    (tmp_path / "fs/cgroup/cpu.max").write_text("200000 100000\n")
    assert default_threads(tmp_path) == 2
