"""Counts what each GPU will hold, before anything loads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from exlkit.backends.exllama.formats import Formats
from exlkit.checkpoint.folder import Checkpoint
from exlkit.checkpoint.formats import exl2
from exlkit.families.architecture import HEAD, layer_of
from exlkit.util.errors import ExlkitError

GIB = 1 << 30
PAGE_SIZE = 256
MAX_TOKENS = 2048  # in one pass
MAX_LOGIT_ROWS = 128  # in one call of the model
MAX_MASK_ENTRIES = 1 << 24  # in one call of attention

NOT_PARALLEL = "Splitting by layer, not by tensor_parallel: %s."

# The bits that a key and a value take, each with a 16-bit scale for 32 values when quantised.
_CACHE_BITS = {16: 32, 8: 17, 6: 13, 4: 9}


@dataclass(frozen=True, slots=True, kw_only=True)
class GpuShare:
    """One GPU's part of a model. Under tensor parallelism each has a part of every layer."""

    device: int
    first_layer: int
    layers: int
    has_head: bool
    weight_bytes: int
    cache_bytes: int
    scratch_bytes: int  # the most that a pass can need
    budget_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.scratch_bytes

    def __str__(self) -> str:
        last = self.first_layer + self.layers - 1
        parts = [f"layers {self.first_layer} to {last}"] * bool(self.layers)
        return (
            f"GPU {self.device}: {' and '.join(parts + ['the head'] * self.has_head)}; "
            f"weights {size(self.weight_bytes)} + cache {size(self.cache_bytes)} + scratch "
            f"{size(self.scratch_bytes)} = {size(self.total_bytes)} of {size(self.budget_bytes)}"
        )


def size(nbytes: float) -> str:
    return f"{nbytes / GIB:.2f} GiB" if nbytes >= GIB / 10 else f"{nbytes / 2**20:.2f} MiB"


def pass_tokens(cache_tokens: int) -> int:
    return min(MAX_TOKENS, whole_pages(cache_tokens))


def table_length(checkpoint: Checkpoint, context: int, cache_tokens: int) -> int:
    """M-RoPE gets rows past the context, where each pass writes its own angles."""
    has_grid = checkpoint.vision is not None and bool(checkpoint.vision.rope_sections)
    return context + pass_tokens(cache_tokens) * has_grid


def whole_pages(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE) * PAGE_SIZE


class Planner:
    def __init__(self, checkpoint: Checkpoint, cache_bits: int) -> None:
        self.formats = Formats(checkpoint)
        self._checkpoint, self._cache_bits = checkpoint, cache_bits
        shape, weights = checkpoint.architecture, checkpoint.weights
        if cache_bits != 16 and shape.head_dim % 32:
            raise ExlkitError(
                f"cache_bits is {cache_bits}, which needs heads of a multiple of 32, and this "
                f"model's have {shape.head_dim}. Use cache_bits 16."
            )
        if checkpoint.rope.dims % 4 or shape.hidden_size % 2:
            raise ExlkitError(
                f"exllamav2's kernels cannot rotate {checkpoint.rope.dims} dimensions with a "
                f"hidden size of {shape.hidden_size}. Use the cpu backend."
            )
        norms = 8 * (shape.hidden_size + shape.heads * shape.head_dim) + 4096
        self._unit_bytes = [norms] * (shape.layers + 1)  # each layer, and then the head
        for module, placement in self.formats.linears.items():
            layer = layer_of(module)
            self._unit_bytes[shape.layers if layer is None else layer] += placement.nbytes
        self.weight_bytes = sum(self._unit_bytes)
        body = [linear for module, linear in weights.linears.items() if module != HEAD]
        # Prompts are multiplied by a linear dequantised whole, in steps of 128 inputs. The head
        # never has enough rows to need that, and may be ten times as large.
        self.dequantized_size = max(-(-one.inputs // 128) * 128 * one.outputs for one in body)
        self._widest = max(shape.hidden_size, *(one.outputs for one in body))

    def by_layer(self, budgets: Sequence[int], context: int, cache_tokens: int) -> list[GpuShare]:
        """Fills the GPUs in order, so that a model uses as few as it can."""
        return _fitted(self._fill, budgets, context, cache_tokens)

    def in_parallel(
        self, budgets: Sequence[int], context: int, cache_tokens: int
    ) -> list[GpuShare]:
        """An estimate: exllamav2 divides each linear itself, in proportion to the budgets."""
        return _fitted(self._divide, budgets, context, cache_tokens)

    def parallel_obstacle(self, budgets: Sequence[int]) -> str | None:
        """Why exllamav2's tensor parallelism would fail or be wrong, flash-attn aside."""
        shape, devices = self._checkpoint.architecture, sum(budget > 0 for budget in budgets)
        smallest_share = min(budget for budget in budgets if budget > 0) / sum(budgets)
        # It leaves out a GPU whose part of a width would be under these sizes.
        widths = shape.hidden_size / 256, shape.intermediate_size / 256, shape.vocab_size / 512
        most_parts = min(2 * shape.kv_heads, *widths)
        obstacles = {
            "it needs two GPUs": devices < 2,
            "it needs EXL2 weights throughout": any(
                placement.kernel != "exl2" for placement in self.formats.linears.values()
            ),
            "it is right only for Llama, Mistral and Qwen2": shape.family
            not in ("llama", "mistral", "qwen2"),
            "it takes no images": self._checkpoint.vision is not None,
            "it has no sliding window": any(shape.windows),
            "it cannot rotate part of a head": self._checkpoint.rope.dims != shape.head_dim,
            "it needs heads that add up to the hidden size": shape.heads * shape.head_dim
            != shape.hidden_size,
            "it needs an MLP width that is a multiple of 128": shape.intermediate_size % 128 != 0,
            "the model is too narrow to give each GPU a part": smallest_share * most_parts < 1,
        }
        return next((reason for reason, holds in obstacles.items() if holds), None)

    def _fill(self, budgets: Sequence[int], context: int, cache_tokens: int) -> list[GpuShare]:
        """The last GPU takes all that is left, whether it fits or not."""
        usable = [device for device, budget in enumerate(budgets) if budget > 0]
        units, first = len(self._unit_bytes), 0
        shares = []
        for device in usable:
            options = [
                self._share(device, budgets[device], first, end, context, cache_tokens)
                for end in range(first + 1, units + 1)
            ]
            if device != usable[-1]:
                options = [share for share in options if share.total_bytes <= share.budget_bytes]
            shares += options[-1:]
            first += len(options)
        return shares

    def _divide(self, budgets: Sequence[int], context: int, cache_tokens: int) -> list[GpuShare]:
        shape = self._checkpoint.architecture
        whole = self._share(0, 0, 0, len(self._unit_bytes), context, cache_tokens)
        # Each block loads whole on the first GPU before it is divided.
        loading = max(self._unit_bytes)
        return [
            GpuShare(
                device=device,
                first_layer=0,
                layers=shape.layers,
                has_head=True,
                weight_bytes=whole.weight_bytes * budget // sum(budgets),
                cache_bytes=whole.cache_bytes
                * -(-shape.kv_heads * budget // sum(budgets))
                // shape.kv_heads,
                scratch_bytes=whole.scratch_bytes + loading,
                budget_bytes=budget,
            )
            for device, budget in enumerate(budgets)
            if budget > 0
        ]

    def _share(
        self, device: int, budget: int, first: int, end: int, context: int, cache_tokens: int
    ) -> GpuShare:
        shape = self._checkpoint.architecture
        layers, has_head = min(end, shape.layers) - first, end > shape.layers
        keys = whole_pages(cache_tokens) * shape.kv_heads * shape.head_dim
        cache = layers * (keys * _CACHE_BITS[self._cache_bits] // 8 + 2048)
        if layers and self._cache_bits != 16:
            cache += 4 * keys  # one layer at a time is unpacked to FP16
        return GpuShare(
            device=device,
            first_layer=first,
            layers=layers,
            has_head=has_head,
            weight_bytes=sum(self._unit_bytes[first:end]),
            cache_bytes=cache,
            scratch_bytes=self._scratch(layers > 0, has_head, context, cache_tokens),
            budget_bytes=budget,
        )

    def _scratch(self, has_layers: bool, has_head: bool, context: int, cache_tokens: int) -> int:
        shape, rows = self._checkpoint.architecture, pass_tokens(cache_tokens)
        state = 2 * rows * max(shape.hidden_size, shape.heads * shape.head_dim)
        inner = 2 * rows * self._widest
        tables = 4 * table_length(self._checkpoint, context, cache_tokens) * shape.head_dim
        # What exllamav2 sets aside at load, and the states that live through a pass.
        held = tables + 2 * self.dequantized_size + 4 * state + 2 * inner * has_layers
        # Attention without flash-attn gathers keys and values, and builds a mask.
        attention = 4 * context * shape.kv_heads * shape.head_dim + 8 * state
        attention += 8 * min(MAX_MASK_ENTRIES, rows * shape.heads * context)
        # The logits as FP16 and then FP32.
        head = self._checkpoint.weights.linears[HEAD]
        logits = 6 * MAX_LOGIT_ROWS * exl2.padded(head.outputs)
        passing = [3 * inner, attention] * has_layers + [logits] * has_head
        return held + max(6 * tables, *passing)


def _fitted(
    arrange: Callable[[Sequence[int], int, int], list[GpuShare]],
    budgets: Sequence[int],
    context: int,
    cache_tokens: int,
) -> list[GpuShare]:
    def shortfall(shares: list[GpuShare]) -> int:
        return sum(max(0, share.total_bytes - share.budget_bytes) for share in shares)

    if not any(budget > 0 for budget in budgets):
        raise ExlkitError("No GPU has any memory to spare. Free some, or use the cpu backend.")
    shares = arrange(budgets, context, cache_tokens)
    if not shortfall(shares):
        return shares
    fits, fails = 0, whole_pages(cache_tokens) // PAGE_SIZE
    while fails - fits > 1:
        pages = (fits + fails) // 2
        if shortfall(arrange(budgets, min(context, pages * PAGE_SIZE), pages * PAGE_SIZE)):
            fails = pages
        else:
            fits = pages
    tokens = fits * PAGE_SIZE
    if not tokens:
        advice = "No context would fit: it needs more GPU memory, or a checkpoint of fewer bits."
    elif cache_tokens > context:
        advice = f"A context of {min(context, tokens)} with cache_tokens {tokens} would fit."
    else:
        advice = f"A context of {tokens} would fit (-l {tokens}), and more with lower cache_bits."
    listed = "".join(f"\n  {share}" for share in shares)
    raise ExlkitError(
        f"The model does not fit: with a cache of {cache_tokens} tokens it is "
        f"{size(shortfall(shares))} short. {advice}{listed}"
    )
