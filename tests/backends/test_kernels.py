"""Each instruction set's products, norms and activations, against NumPy and the portable ones."""

import dataclasses

import numpy as np
import pytest
from helpers import relative_error

from exlkit.backends.cpu import _native
from exlkit.backends.cpu.matrices import pack, pack_in_turn
from exlkit.checkpoint.formats.quantized import QuantizedWeight, pack_columns
from exlkit.checkpoint.tensors import to_float32

WIDTHS = (2, 3, 4, 5, 6, 8)
PORTABLE = _native.Runtime(1, "portable")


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


@pytest.mark.parametrize("inputs", [512, 2048])
def test_long_passes_through_several_panels_equal_single_batches(runtime, inputs):
    """The matrix has 2.3 MB, so its last panel is narrow, as are its last strip and batch."""
    rng = np.random.default_rng(inputs)
    weight, _ = weight_of(rng, [(8, 128)] * (inputs // 128), 2_300_000 // inputs)
    matrix = pack(runtime, weight)
    rows = rng.normal(size=(70, inputs)).astype(np.float32)
    batches = [runtime.multiply(matrix, rows[first : first + 32]) for first in (0, 32, 64)]
    assert np.array_equal(runtime.multiply(matrix, rows), np.concatenate(batches))


def test_matrices_that_share_their_banks_give_what_they_do_alone(runtime):
    rng = np.random.default_rng(0)
    first, _ = weight_of(rng, [(6, 32), (4, 300), (3, 20)], 300)
    second, _ = weight_of(rng, [(8, 32), (2, 64)], 300, symmetric=True)
    weights = [(first, None), (second, rng.normal(size=300).astype(np.float32))]
    for (weight, bias), matrix in zip(weights, pack_in_turn(runtime, weights), strict=True):
        rows = rng.normal(size=(9, len(weight.inputs))).astype(np.float32)
        alone = pack(runtime, weight, bias)
        assert matrix.nbytes == alone.nbytes
        assert np.array_equal(runtime.multiply(matrix, rows), runtime.multiply(alone, rows))

    narrow, _ = weight_of(rng, [(4, 32)], 40)
    with pytest.raises(ValueError, match="equally many outputs"):
        pack_in_turn(runtime, [(narrow, None), (first, None)])


def test_zero_points_are_dropped_only_if_all_are_in_the_middle(runtime):
    rng = np.random.default_rng(0)
    implied, _ = weight_of(rng, [(4, 32), (8, 64), (3, 32)], 40, symmetric=True)
    zeros = np.repeat(np.array([[8], [128], [4]], np.uint8), 40, axis=1)
    stated = dataclasses.replace(implied, zeros=zeros)
    rows = rng.choice([-1, 1], (3, 128))  # these round exactly
    assert pack(runtime, stated).nbytes == pack(runtime, implied).nbytes
    assert np.array_equal(multiply(runtime, stated, rows), multiply(runtime, implied, rows))

    zeros[-1, -1] += 1
    assert pack(runtime, stated).nbytes > pack(runtime, implied).nbytes
    assert relative_error(multiply(runtime, stated, rows), rows @ stated.decode().T) < 1e-5


def with_scale_codes(rng, weight):
    """Returns a weight with scales as EXL2 holds them, and the same with each scale written out."""
    groups = len(weight.group_bits)
    # Every finite float16 may occur, subnormal ones too.
    tables = rng.integers(0, 0x7C00, (groups, 16), np.uint16).view(np.float16)
    codes = rng.integers(0, 16, (groups, weight.outputs), np.uint8)
    written_out = tables[np.arange(groups)[:, None], codes]
    coded = dataclasses.replace(weight, scales=tables, scale_codes=codes)
    return coded, dataclasses.replace(weight, scales=written_out)


def test_scale_codes_give_the_bits_that_their_scales_do(runtime):
    rng = np.random.default_rng(0)
    for _ in range(40):
        sizes = rng.choice([16, 32, 64, 128, 300], rng.integers(1, 20))
        groups = [(int(rng.choice(WIDTHS)), int(size)) for size in sizes]
        weight, matrix = weight_of(rng, groups, int(rng.integers(1, 70)), symmetric=True)
        coded, written_out = with_scale_codes(rng, weight)
        rows = rng.normal(size=(rng.choice([1, 3, 8, 33]), len(matrix)))
        rows[0, rng.integers(len(matrix))] = 1000  # this gets a second pass
        assert np.array_equal(multiply(runtime, coded, rows), multiply(runtime, written_out, rows))


def test_scale_codes_take_four_bits_each_as_in_the_file(runtime):
    rng = np.random.default_rng(0)
    weight, _ = weight_of(rng, [(2, 32)] * 16, 64, symmetric=True)
    coded, _ = with_scale_codes(rng, weight)
    assert pack(runtime, coded).nbytes == weight.words.nbytes + 16 * 64 // 2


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
def test_long_and_short_groups_in_tiles_of_every_height(runtime, bits):
    rng = np.random.default_rng(bits)
    weight, matrix = weight_of(rng, [(bits, size) for size in (300, 160, 32, 32, 64)], 40)
    rows = rng.choice([-1, 1], (15, 588)) * rng.uniform(1, 2, (15, 1))  # these round exactly
    found = multiply(runtime, weight, rows)
    assert relative_error(found, rows @ matrix) < 1e-5
    for index in range(len(rows)):
        assert np.array_equal(found[index], multiply(runtime, weight, rows[[index]])[0])
    for count in range(2, len(rows)):
        assert np.array_equal(found[-count:], multiply(runtime, weight, rows[-count:]))


@pytest.mark.parametrize("bits", WIDTHS)
def test_an_outlier_does_not_flatten_its_neighbours(runtime, bits):
    rng = np.random.default_rng(0)
    weight, matrix = weight_of(rng, [(bits, 64)] * 4, 16)
    rows = rng.normal(size=(3, 256))
    rows[:2, 70] = 1000
    outlier = np.outer(rows[:, 70], matrix[70])
    assert relative_error(multiply(runtime, weight, rows) - outlier, rows @ matrix - outlier) < 0.03


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("ratio", [3, 7, 100, 500])
def test_a_quiet_block_keeps_its_precision_beside_loud_ones(runtime, bits, ratio):
    """The blocks of a group share a unit, and yet each is rounded to a scale near its own."""
    rng = np.random.default_rng(bits)
    weight, matrix = weight_of(rng, [(bits, 128)], 64)
    quiet, loud = weight.inputs[:32], weight.inputs[32:]
    rows = np.zeros((20, 128))
    rows[:, loud] = ratio * rng.choice([-1, 1], (20, 96))  # these round exactly
    rows[:, quiet] = rng.uniform(-1, 1, (20, 32))
    found = multiply(runtime, weight, rows) - rows[:, loud] @ matrix[loud]
    assert relative_error(found, rows[:, quiet] @ matrix[quiet]) < 0.01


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


def new_program(runtime, rows=8):
    return _native.Program(runtime, rows, 2, 1, 1, 1, 2)


def run(program, output, rows, adapters=None):
    """Runs a program that has no attention, with each row a sequence of its own."""
    program.set_output(output)
    spans = [(1, 0, 1, [0], adapter) for adapter in adapters or [-1] * len(rows)]
    return program.run(np.asarray(rows, np.float32), spans)


def test_matrices_that_differ_only_in_width_do_not_share_their_activations(runtime):
    """Rounded activations carry a sum that is already multiplied by the width's middle code."""
    weights = [weight_of(np.random.default_rng(0), [(bits, 64)], 16)[0] for bits in (4, 6)]
    weights[1] = dataclasses.replace(weights[1], inputs=weights[0].inputs)
    rows = np.random.default_rng(1).normal(1, 1, (3, 64))
    program = new_program(runtime)
    source, *outputs = (program.add_buffer(width) for width in (64, 16, 16))
    matrices = [pack(runtime, weight) for weight in weights]
    program.add_linear(source, list(zip(matrices, outputs, strict=True)))
    for weight, output in zip(weights, outputs, strict=True):
        assert relative_error(run(program, output, rows), rows @ weight.decode().T) < 0.012


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("gains", [45, 90])
def test_norms(runtime, centered, gains):
    rng = np.random.default_rng(0)
    rows = rng.normal(1, 1, (5, 90))
    gain, bias = rng.normal(size=(2, gains))
    program = new_program(runtime)
    buffer = program.add_buffer(90)
    program.add_norm(buffer, buffer, gain, bias, 45, 0.1, centered, accumulate=True)
    heads = rows.reshape(5, 2, 45)
    if centered:
        heads = heads - heads.mean(axis=2, keepdims=True)
    heads = heads / np.sqrt((heads**2).mean(axis=2, keepdims=True) + 0.1)
    wanted = rows + (heads * gain.reshape(-1, 45) + bias.reshape(-1, 45)).reshape(5, 90)
    assert relative_error(run(program, buffer, rows), wanted) < 1e-6


def silu(x):
    return x / (1 + np.exp(-x))


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize("activation", [silu, gelu_tanh])
def test_activations(runtime, activation, is_gated):
    rows = np.linspace(-5, 5, 130).reshape(5, 26) ** 3
    identity = pack(runtime, np.eye(26, dtype=np.float32))
    program = new_program(runtime)
    source, target = program.add_buffer(26), program.add_buffer(26)
    kind = getattr(_native.Activation, activation.__name__.upper())
    program.add_activated(source, target, identity if is_gated else None, identity, kind)
    wanted = activation(rows) * (rows if is_gated else 1)
    np.testing.assert_allclose(run(program, target, rows), wanted, rtol=1e-4, atol=1e-12)


def test_soft_cap_on_the_wanted_rows(runtime):
    rows = np.random.default_rng(0).normal(0, 40, (5, 5000)).astype(np.float32)
    rows[1, :2] = 1e30, -1e30
    program = new_program(runtime)
    buffer = program.add_buffer(5000)
    program.add_keep_wanted([buffer])
    program.add_soft_cap(buffer, 30)
    program.set_output(buffer)
    found = program.run(rows, [(2, 0, 1, [0], -1), (3, 2, 2, [0], -1)])
    np.testing.assert_allclose(found, 30 * np.tanh(rows[[1, 3, 4]] / 30), atol=2e-5)


def test_adapters_are_mixed_in_one_batch(runtime):
    rng = np.random.default_rng(0)
    weight, dense = weight_of(rng, [(4, 64)], 40)
    matrix = pack(runtime, weight)
    updates = {-1: 0 * dense, 1: 0 * dense, 3: 0 * dense}  # none of these changes this matrix
    for adapter, rank in ((0, 3), (2, 40)):
        down = rng.normal(size=(rank, 64)).astype(np.float32)
        up = rng.normal(size=(40, rank)).astype(np.float32)
        matrix.set_update(adapter, pack(runtime, down), pack(runtime, up), 0.25)
        updates[adapter] = 0.25 * (up @ down).T
    program = new_program(runtime, 64)
    source, target = program.add_buffer(64), program.add_buffer(40)
    program.add_linear(source, [(matrix, target)])
    adapters = [0, -1, 2, 1, 3, *[2] * 40, 0, 0]
    rows = rng.normal(size=(len(adapters), 64))
    found = run(program, target, rows, adapters)
    base = multiply(runtime, weight, rows)
    for index, adapter in enumerate(adapters):
        assert relative_error(found[index], base[index] + rows[index] @ updates[adapter]) < 1e-5
        assert np.array_equal(found[index], run(program, target, rows[[index]], [adapter])[0])


@pytest.mark.parametrize(("renormalize", "has_shared"), [(True, False), (False, True)])
def test_experts(runtime, renormalize, has_shared):
    rng = np.random.default_rng(0)

    def floats(*shape):
        return rng.normal(0, 0.3, shape).astype(np.float32)

    widths = [20] * 5 + ([50] if has_shared else [])
    mlps = [(floats(width, 24), floats(width, 24), floats(24, width)) for width in widths]
    router, shared_gate, rows = floats(5, 24), floats(1, 24), 3 * floats(100, 24)
    odds = np.exp(rows @ router.T)
    weights = np.where(odds >= np.sort(odds)[:, [-2]], odds, 0)
    weights /= (weights if renormalize else odds).sum(axis=1, keepdims=True)
    weights = np.hstack([weights, 1 / (1 + np.exp(-rows @ shared_gate.T))])
    wanted = rows.copy()
    for index, (gate, up, down) in enumerate(mlps):
        wanted += 0.5 * weights[:, [index]] * ((silu(rows @ gate.T) * (rows @ up.T)) @ down.T)

    program = new_program(runtime, 100)
    buffer = program.add_buffer(24)
    experts = [(*(pack(runtime, part) for part in mlp), _native.Activation.SILU) for mlp in mlps]
    gate = pack(runtime, shared_gate) if has_shared else None
    program.add_experts(buffer, buffer, pack(runtime, router), experts, 2, renormalize, gate, 0.5)
    found = run(program, buffer, rows)
    assert relative_error(found, wanted) < 1e-5
    for part in (slice(0, 1), slice(7, 10), slice(99, 100)):
        assert np.array_equal(found[part], run(program, buffer, rows[part]))
    assert np.isnan(run(program, buffer, np.full((1, 24), np.nan))).all()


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


@pytest.mark.parametrize("field", ["scales", "scale_codes"])
def test_the_extension_checks_the_shapes_of_scale_codes(field):
    rng = np.random.default_rng(0)
    coded, _ = with_scale_codes(rng, weight_of(rng, [(4, 64)], 24, symmetric=True)[0])
    with pytest.raises(ValueError, match=r"must be \[groups, columns"):
        pack(PORTABLE, dataclasses.replace(coded, **{field: getattr(coded, field)[:, 1:]}))


@pytest.mark.parametrize(
    "span", [(1, 64, 0, [0]), (1, 0, 0, [1]), (1, -1, 0, [0]), (1, 0, 2, [0]), (2, 0, 0, [0])]
)
def test_the_extension_checks_a_span(span):
    program = _native.Program(PORTABLE, 8, 1, 1, 1, 1, 2)
    program.set_output(program.add_buffer(4))
    with pytest.raises(ValueError):
        program.run(np.zeros((1, 4), np.float32), [(*span, -1)])
