"""Each instruction set's attention and cache against NumPy."""

import numpy as np
import pytest
from helpers import relative_error

from exlkit.backends.cpu import _native
from exlkit.backends.cpu.matrices import pack


def attend(runtime, queries, keys, values, chunk=400, bits=16, **options):
    """Runs attention alone, on arrays of [token, head, dim]."""
    count, heads, dim = queries.shape
    kv_heads = keys.shape[1]
    rows = np.concatenate([queries, keys, values], axis=1, dtype=np.float32).reshape(count, -1)
    program = _native.Program(runtime, 400, 8, 1, heads, kv_heads, dim, bits)
    widths = [heads * dim, kv_heads * dim, kv_heads * dim]
    source, *parts, target = map(program.add_buffer, [sum(widths), *widths, heads * dim])
    selectors = np.split(np.eye(sum(widths), dtype=np.float32), np.cumsum(widths)[:2])
    matrices = [pack(runtime, selector) for selector in selectors]
    program.add_linear(source, list(zip(matrices, parts, strict=True)))
    program.add_attention(0, *parts, target, dim**-0.5, **options)
    program.set_output(target)
    pages = [2, 0, 3, 6, 5]
    results = []
    for start in range(0, len(rows), chunk):
        part = rows[start : start + chunk]
        results.append(program.run(part, [(len(part), start, 0, pages, -1)]))
        # The open page moves to a spare one, as it does when a sequence forks.
        index = (start + len(part)) // _native.PAGE_SIZE
        spare = min(set(range(8)) - set(pages))
        program.copy(pages[index], spare)
        pages[index] = spare
    return np.concatenate(results)


def hadamard(dim):
    """The orthogonal matrix by which keys are turned before they are rounded to 8 bits."""
    matrix = np.ones((1, 1))
    while dim % (2 * len(matrix)) == 0:
        matrix = np.kron([[1, 1], [1, -1]], matrix) / np.sqrt(2)
    return np.kron(np.eye(dim // len(matrix)), matrix)


def rounded(heads, max_code):
    """Rounds each head to codes of at most this size, and of a length of at most 32,700."""
    by_peak = np.abs(heads).max(axis=-1, keepdims=True) / max_code
    steps = np.maximum(by_peak, np.linalg.norm(heads, axis=-1, keepdims=True) / 32700)
    return np.rint(heads / steps) * steps


def as_multiplied(queries, keys, values, bits):
    """The queries, keys and values as attention rounds them."""
    if bits == 16:
        return rounded(queries, 32767), rounded(keys, 32767), rounded(values, 8191)
    turn = hadamard(keys.shape[-1])
    queries = rounded(queries @ turn, 32767) @ turn.T
    return queries, rounded(keys @ turn, 127) @ turn.T, rounded(values, 127)


def attention_of(queries, keys, values, window=0, cap=0):
    """The arguments are [token, head, dim], and the result is [token, head * dim]."""
    count, heads, dim = queries.shape
    keys, values = (np.repeat(part, heads // part.shape[1], axis=1) for part in (keys, values))
    scores = queries.transpose(1, 0, 2) @ keys.transpose(1, 2, 0) / np.sqrt(dim)
    if cap:
        scores = cap * np.tanh(scores / cap)
    behind = np.subtract.outer(range(count), range(count))
    scores[:, (behind < 0) | (behind >= (window or count))] = -np.inf
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    mixed = weights / weights.sum(axis=2, keepdims=True) @ values.transpose(1, 0, 2)
    return mixed.transpose(1, 0, 2).reshape(count, -1)


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "cap", "size"),
    [
        (4, 2, 32, 0, 0, 1),
        (7, 1, 24, 70, 0, 1),
        (2, 2, 6, 1, 0, 1e-5),
        (50, 1, 4, 9, 0, 1),
        (5, 1, 9, 0, 0, 1),
        (3, 1, 64, 0, 0, 30),
        (2, 1, 80, 140, 2, 2),
    ],
)
def test_attention(runtime, heads, kv_heads, dim, window, cap, size, bits):
    rng = np.random.default_rng(0)
    queries = rng.normal(0, size, (300, heads, dim))
    # Inputs that are rounded already lie far from any tie, which float32 might break otherwise.
    parts = as_multiplied(queries, *rng.normal(0, size, (2, 300, kv_heads, dim)), bits)
    options = {"bits": bits, "window": window, "soft_cap": cap}
    found = attend(runtime, *parts, **options)
    assert relative_error(found, attention_of(*as_multiplied(*parts, bits), window, cap)) < 1e-4
    # Single tokens have their contexts split among the threads.
    for chunk in (1, 37):
        assert np.array_equal(found, attend(runtime, *parts, chunk, **options))


@pytest.mark.parametrize("window", [0, 700])
def test_a_long_context_gives_the_same_bits_however_its_chunks_are_taken(window):
    # Threads begin and steal in the middle of the one kv head's context. So some chunks are merged
    # at once and others are left for the end, in a mix that changes from token to token.
    rows = np.random.default_rng(0).normal(size=(2100, 64)).astype(np.float32)
    for threads in (2, 5, 16):
        runtime = _native.Runtime(threads, _native.instruction_sets()[0])
        program = _native.Program(runtime, len(rows), 33, 1, 1, 1, 64, 16)
        source, target = program.add_buffer(64), program.add_buffer(64)
        program.add_attention(0, source, source, source, target, 0.01, window=window)
        program.set_output(target)
        whole = program.run(rows, [(len(rows), 0, 0, range(33), -1)])
        for position in range(2000, len(rows)):
            (alone,) = program.run(rows[[position]], [(1, position, 0, range(33), -1)])
            assert np.array_equal(alone, whole[position])


def test_no_thread_is_left_alone_with_a_very_long_context():
    # The chunks' results for the two kv heads together are past the limit for short groups.
    heads, dim, history = 48, 128, 5200
    runtime = _native.Runtime(4, _native.instruction_sets()[0])
    program = _native.Program(runtime, 1, 2, 1, heads, 2, dim, 16)
    queries, keys, values, target = map(program.add_buffer, [heads * dim, 256, 256, heads * dim])
    program.add_attention(0, queries, keys, values, target, 0.1)
    program.set_output(target)
    runtime.start_trace()
    span = (1, history * _native.PAGE_SIZE, 0, [0] * history + [1], -1)
    program.run(np.ones((1, heads * dim), np.float32), [span])
    (tasks,) = [tasks for name, tasks, _ in runtime.stop_trace() if name == "attend"]
    assert tasks >= 4 * 8


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(
    ("query_size", "query_bias", "key_bias"), [(1, 0, 0), (0.05, 0, 0), (5, 0, 0), (1, 10, 100)]
)
def test_the_16_bit_cache_loses_less_than_float16(runtime, dim, query_size, query_bias, key_bias):
    queries, keys, values = np.random.default_rng(0).normal(size=(3, 300, 1, dim))
    queries *= query_size
    queries[..., 5] += query_bias
    keys[..., 5] += key_bias
    wanted = attention_of(queries, keys, values)
    in_float16 = attention_of(queries, keys.astype(np.float16), values.astype(np.float16))
    found = attend(runtime, queries, keys, values)
    assert relative_error(found, wanted) < relative_error(in_float16, wanted)


@pytest.mark.parametrize("dim", [64, 256])
@pytest.mark.parametrize("bits", [16, 8])
def test_the_largest_sums_of_attention_do_not_overflow(runtime, bits, dim):
    """Equal keys get equal weights, and equal codes then give the highest sums that can occur."""
    ones = np.ones((130, 1, dim))
    tolerance = 0.5 * (dim**0.5 + 128**0.5) / 32700  # half a code of a value, and of a weight
    for sign in (1, -1):
        found = attend(runtime, ones, sign * ones, sign * ones, bits=bits)
        np.testing.assert_allclose(found, sign, rtol=tolerance)
    # A value that lies along one dim has the largest code.
    along_one = ones * np.eye(dim)[0]
    found = attend(runtime, ones, ones, along_one, bits=bits)
    np.testing.assert_allclose(found, along_one[:, 0], rtol=tolerance)
    # A key that is parallel to the query must win, which it would not if its score wrapped around.
    keys = np.concatenate([ones[:1], -ones[1:]])
    np.testing.assert_allclose(attend(runtime, 3 * ones, keys, keys, bits=bits), 1, rtol=tolerance)


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize("part", range(3))
def test_a_fault_shows_in_attention_and_leaves_no_trace_in_the_page(runtime, part, fault, bits):
    program = _native.Program(runtime, 8, 1, 1, 1, 1, 4, bits)
    source, *parts, target = (program.add_buffer(4) for _ in range(5))
    # Of the queries, keys and values, one is a copy of the rows, and the other two stay 0.
    program.add_linear(source, [(pack(runtime, np.eye(4, dtype=np.float32)), parts[part])])
    program.add_attention(0, *parts, target, 1)
    program.set_output(target)
    rows = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
    clean = program.run(rows[:3], [(3, 0, 0, [0], -1)])
    rows[3:] = fault
    assert np.isnan(program.run(rows, [(8, 0, 0, [0], -1)])[3:]).all()
    assert np.isfinite(clean).all()
    assert np.array_equal(program.run(rows[:3], [(3, 0, 0, [0], -1)]), clean)


def test_a_huge_channel_of_the_keys_does_not_flatten_the_rest_at_8_bits(runtime):
    queries, keys, values = np.random.default_rng(0).normal(size=(3, 100, 1, 128))
    keys[..., 5] += 100
    wanted = attention_of(queries, keys, values)
    plain_error = relative_error(attention_of(queries, rounded(keys, 127), values), wanted)
    assert relative_error(attend(runtime, queries, keys, values, bits=8), wanted) < plain_error / 5


@pytest.mark.parametrize("target", range(3))
def test_attention_cannot_overwrite_what_its_other_tasks_read(runtime, target):
    program = _native.Program(runtime, 8, 1, 1, 1, 1, 2)
    buffers = [program.add_buffer(2) for _ in range(3)]
    with pytest.raises(ValueError, match="in place"):
        program.add_attention(0, *buffers, buffers[target], 1)
