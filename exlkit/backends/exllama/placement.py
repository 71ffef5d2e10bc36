"""Which part of a model each GPU holds, and the sizes that the plan and the backend agree on."""

from dataclasses import dataclass

GIB = 1 << 30
PAGE_SIZE = 256  # flash-attn takes no smaller page
MAX_TOKENS = 2048  # in one pass
MAX_SPANS = 64  # in one pass
MAX_LOGIT_ROWS = 128  # in one product with the head
MAX_SCORES = 1 << 24  # held at once, by attention that has no fused kernel
MAX_GATHERED_KEYS = 8192  # copied at once by such attention, unless one span has more
MAX_FUSED_PARALLEL_ROWS = 64  # in a pass of exllamav2's fused tensor parallelism
MAX_GRAPH_ROWS = 32  # in a pass that CUDA graphs replay; a longer one dequantises its weights
MAX_REPACKED_CODES = 1 << 22  # unpacked at once, while a linear loads


@dataclass(frozen=True, slots=True, kw_only=True)
class GpuShare:
    """One GPU's part of a model, and the memory that it takes.

    Under tensor parallelism every GPU has a part of every layer, in proportion to its `kv_heads`.
    """

    device: int
    first_layer: int
    layers: int
    has_head: bool
    weight_bytes: int  # adapters included
    cache_bytes: int
    scratch_bytes: int  # the most that a pass can need
    budget_bytes: int
    first_kv_head: int = 0
    kv_heads: int | None = None  # None where the GPU holds whole layers
    draft_bytes: int = 0  # all that a draft model takes on this GPU
    vision_bytes: int = 0  # all that the vision tower takes on this GPU

    @property
    def total_bytes(self) -> int:
        """The most memory that the GPU will need."""
        own_bytes = self.weight_bytes + self.cache_bytes + self.scratch_bytes
        return own_bytes + self.draft_bytes + self.vision_bytes

    def __str__(self) -> str:
        parts = []
        if self.layers:
            parts.append(f"layers {self.first_layer} to {self.first_layer + self.layers - 1}")
        if self.has_head:
            parts.append("the head")
        contents = " and ".join(parts) or "no layers"
        if self.kv_heads is not None:
            last_kv_head = self.first_kv_head + self.kv_heads - 1
            contents = f"part of {contents} (KV heads {self.first_kv_head} to {last_kv_head})"
        terms = [
            f"weights {size(self.weight_bytes)}",
            f"cache {size(self.cache_bytes)}",
            f"scratch {size(self.scratch_bytes)}",
        ]
        if self.draft_bytes:
            terms.append(f"draft model {size(self.draft_bytes)}")
        if self.vision_bytes:
            terms.append(f"vision tower {size(self.vision_bytes)}")
        return (
            f"GPU {self.device}: {contents}; {' + '.join(terms)} = "
            f"{size(self.total_bytes)} of {size(self.budget_bytes)}"
        )


@dataclass(frozen=True, slots=True)
class Shard:
    """The fraction of each linear's outputs that one GPU computes, counted in KV heads."""

    first: int = 0
    count: int = 1
    total: int = 1

    def columns(self, width: int) -> slice:
        """Return this GPU's outputs, of a linear that has `width` of them.

        The kernels take runs of 32 outputs. A width that divides evenly into such runs, as those of
        attention do, is divided exactly. Any other is cut at multiples of 64.
        """
        unit = 32 if width % (32 * self.total) == 0 else 64
        units = width // unit
        end = self.first + self.count
        start = units * self.first // self.total * unit
        stop = width if end == self.total else units * end // self.total * unit
        return slice(start, stop)

    def width(self, width: int) -> int:
        """Return how many of `width` outputs are this GPU's."""
        columns = self.columns(width)
        return int(columns.stop - columns.start)

    def heads(self, heads: int) -> slice:
        """Return this GPU's query heads or KV heads."""
        per_kv_head = heads // self.total
        return slice(self.first * per_kv_head, (self.first + self.count) * per_kv_head)


def shard_of(share: GpuShare, all_kv_heads: int) -> Shard:
    """Return a GPU's fraction of each of its linears."""
    if share.kv_heads is None:
        return Shard()
    return Shard(share.first_kv_head, share.kv_heads, all_kv_heads)


def size(nbytes: float) -> str:
    """Return a number of bytes as GiB or MiB, for a message."""
    return f"{nbytes / GIB:.2f} GiB" if nbytes >= GIB / 10 else f"{nbytes / 2**20:.2f} MiB"


def page_count(tokens: int) -> int:
    """Return the number of pages that hold this many tokens."""
    return -(-tokens // PAGE_SIZE)


def pass_tokens(cache_tokens: int) -> int:
    """Return the most tokens in one pass, which sizes the scratch memory."""
    return min(MAX_TOKENS, page_count(cache_tokens) * PAGE_SIZE)
