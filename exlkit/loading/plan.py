"""The plan of what each GPU will hold, which `inspect` shows and `load` follows."""

import bisect
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

from exlkit.backends.exllama.formats import KERNEL_STEP, widening_notice
from exlkit.backends.exllama.memory import VALUES_PER_SCALE, CacheSize, Footprint
from exlkit.backends.exllama.placement import PAGE_SIZE, GpuShare, Shard, page_count, size
from exlkit.families.decoder import Decoder, Experts
from exlkit.loading.info import ModelInfo
from exlkit.loading.opening import OpenedModel
from exlkit.loading.split import Budgets, Demand, shortfall, split_by_layer, split_in_parallel
from exlkit.util.errors import BackendError, CheckpointError
from exlkit.vision.memory import gpu_bytes

Split = Callable[[Demand, Budgets], list[GpuShare]]

# No quantiser goes below this many bits a weight.
_LEAST_BITS = 2
# What torch keeps for cuBLAS and cuBLASLt on the vision tower's thread. Older GPUs take less.
TOWER_WORKSPACE_BYTES = 33 << 20
# The kernels of a quantised cache index a layer's keys with an int32, and add a sequence's length
# to its page's offset before they compare.
_MAX_QUANTIZED_KEY_VALUES = 1 << 31


@dataclass(frozen=True, slots=True)
class Plan:
    """The share of each GPU that is used, and what the user should know about the choice."""

    shares: list[GpuShare]
    warnings: list[str]

    @property
    def cpu_layers(self) -> int:
        """How many of the first layers run on the CPU."""
        return self.shares[0].first_layer

    def applied_to(self, info: ModelInfo) -> ModelInfo:
        """Return a model's info with this plan in it."""
        return replace(info, gpu_plan=self.shares, cpu_layers=self.cpu_layers)


def plan_gpus(opened: OpenedModel, budgets: Iterable[int]) -> Plan:
    """Place a model, with its adapters, draft model and vision tower, within each GPU's bytes.

    It takes no more of `budgets` than it needs. A budget of 0 skips a GPU.

    Raises:
        BackendError: The kernels cannot run the model, or it does not fit. The message then lists
            each change that would make it fit.
    """
    demand = _demand(opened)
    with_tower = replace(demand, vision_bytes=_vision_bytes(opened))
    warnings = []
    if notice := widening_notice(opened.checkpoint.weights.linears.values()):
        warnings.append(notice)

    usable: dict[int, int] = {}
    for device, budget in enumerate(budgets):
        if budget > 0:
            usable[device] = budget
            if not opened.settings.tensor_parallel and _fits(split_by_layer, usable, with_tower):
                break
    if not usable:
        raise BackendError("No GPU has any memory to spare. Free some, or use the cpu backend.")

    split: Split = split_by_layer
    if opened.settings.tensor_parallel:
        if obstacle := _parallel_obstacle(demand.decoder, len(usable)):
            warnings.append(f"Splitting by layer, not by tensor_parallel: {obstacle}.")
        else:
            split = split_in_parallel

    fits = partial(_fits, split, usable)
    if opened.settings.cpu_layers == "auto":
        demand = replace(demand, cpu_layers=_fewest_cpu_layers(fits, demand) or 0)
    if not fits(demand):
        raise _does_not_fit(split(demand, usable), demand, _ways_out(fits, demand))
    _check_cache_is_indexable(demand, max(share.kv_heads or 0 for share in split(demand, usable)))
    with_tower = replace(with_tower, cpu_layers=demand.cpu_layers)
    if fits(with_tower):
        return Plan(split(with_tower, usable), warnings)
    warnings.append(
        f"Images are encoded on the CPU, which is slow, because the GPUs lack the "
        f"{size(with_tower.vision_bytes)} that the vision tower may need. A smaller context, or "
        "smaller images through image_options such as max_pixels, would make room."
    )
    return Plan(split(demand, usable), warnings)


def cache_size(opened: OpenedModel) -> CacheSize:
    """Return the cache that the keywords ask for."""
    info = opened.info
    return CacheSize(
        context=info.context, tokens=info.cache_tokens, bits=opened.settings.cache_bits
    )


def _demand(opened: OpenedModel) -> Demand:
    """Return what a model asks of the GPUs, or raise if the kernels cannot run it at all."""
    checkpoint, bits = opened.checkpoint, opened.settings.cache_bits
    decoder = checkpoint.decoder
    if bits != 16 and decoder.head_dim % VALUES_PER_SCALE:
        raise BackendError(
            f"cache_bits is {bits}, which needs heads of a multiple of {VALUES_PER_SCALE}, and "
            f"this model's have {decoder.head_dim}. Use cache_bits 16."
        )
    for rope in checkpoint.ropes:
        if rope.dims % 4 or decoder.hidden_size % 2:
            raise BackendError(
                f"exllamav2's kernels cannot rotate {rope.dims} dimensions with a "
                f"hidden size of {decoder.hidden_size}. Use the cpu backend."
            )
    bits_per_weight = opened.info.bits_per_weight
    if opened.info.format != "exl2":  # narrower codes are widened to 4 bits
        bits_per_weight = max(bits_per_weight, 4)
    cpu_layers = opened.settings.cpu_layers
    adapters = list(opened.adapters.values())
    return Demand(
        decoder=decoder,
        footprint=cache(partial(Footprint, decoder, checkpoint.weights.linears, adapters)),
        cache=cache_size(opened),
        bits_per_weight=bits_per_weight,
        cpu_layers=cpu_layers if isinstance(cpu_layers, int) else 0,
        draft=None if opened.draft is None else _demand(opened.draft),
    )


def _check_cache_is_indexable(demand: Demand, parallel_kv_heads: int = 0) -> None:
    """Raise if a quantised cache is too large. Tensor parallelism leaves a GPU fewer KV heads."""
    cache, decoder = demand.cache, demand.decoder
    width = (parallel_kv_heads or decoder.kv_heads) * decoder.head_dim
    most_tokens = _MAX_QUANTIZED_KEY_VALUES // width
    tokens = page_count(cache.tokens) * PAGE_SIZE + cache.context
    if cache.bits != 16 and tokens > most_tokens:
        raise BackendError(
            f"context and cache_tokens add up to {tokens}, and with cache_bits {cache.bits} "
            f"exllamav2's kernels can address only {most_tokens} for this model. Lower one of "
            "them, or use cache_bits 16."
        )
    if demand.draft is not None:
        _check_cache_is_indexable(demand.draft)


def _parallel_obstacle(decoder: Decoder, gpus: int) -> str | None:
    """Return why a model's linears cannot be divided among this many GPUs, or None."""
    if gpus < 2:
        return "it needs two GPUs"
    if any(isinstance(layer.mlp, Experts) for layer in decoder.layers):
        return "it does not divide a mixture of experts"
    if decoder.kv_heads < gpus:
        return f"each of {gpus} GPUs needs a KV head, and the model has {decoder.kv_heads}"
    if decoder.head_dim % KERNEL_STEP:
        return f"it needs heads of a multiple of {KERNEL_STEP}"
    widths = {projection.outputs for projection in decoder.projections()}
    shards = [Shard(head, 1, decoder.kv_heads) for head in range(decoder.kv_heads)]
    if not all(shard.width(width) for shard in shards for width in widths):
        return "the model is too narrow to give each GPU a part"
    return None


def _vision_bytes(opened: OpenedModel) -> int:
    if opened.checkpoint.vision is None:
        return 0
    try:
        options = opened.settings.image_options or {}
        return gpu_bytes(opened.checkpoint, options, opened.info.context) + TOWER_WORKSPACE_BYTES
    except CheckpointError:  # text still works, and the first image will get this error
        return 0


def _fits(split: Split, budgets: Budgets, demand: Demand) -> bool:
    return not shortfall(split(demand, budgets))


def _fewest_cpu_layers(fits: Callable[[Demand], bool], demand: Demand) -> int | None:
    """Return the fewest layers on the CPU with which the rest fit, or None if not even all do."""
    counts = range(len(demand.decoder.layers), -1, -1)
    return _most(counts, lambda count: fits(replace(demand, cpu_layers=count)))


def _does_not_fit(shares: list[GpuShare], demand: Demand, ways_out: Iterable[str]) -> BackendError:
    summary = (
        f"The model does not fit: with a cache of {demand.cache.tokens} tokens it is "
        f"{size(shortfall(shares))} short."
    )
    return BackendError("\n".join([summary, *(f"  {share}" for share in shares), *ways_out]))


def _ways_out(fits: Callable[[Demand], bool], demand: Demand) -> Iterator[str]:
    """Yield a sentence for each single change that would make the model fit, with its value."""
    cache_now = demand.cache

    def with_pages(pages: int) -> Demand:
        tokens = pages * PAGE_SIZE
        context = min(cache_now.context, tokens)
        return replace(demand, cache=replace(cache_now, context=context, tokens=tokens))

    pages = _most(range(1, page_count(cache_now.tokens)), lambda pages: fits(with_pages(pages)))
    if pages is None:
        yield "No context would fit."
    elif cache_now.tokens > cache_now.context:
        smaller = with_pages(pages).cache
        yield f"A context of {smaller.context} with cache_tokens {smaller.tokens} would fit."
    else:
        yield f"A context of {pages * PAGE_SIZE} would fit (-l {pages * PAGE_SIZE})."

    if demand.decoder.head_dim % VALUES_PER_SCALE == 0:
        for bits in (8, 6, 4):
            if bits < cache_now.bits and fits(replace(demand, cache=replace(cache_now, bits=bits))):
                yield f"The whole context would fit with cache_bits {bits} (--cache-bits {bits})."
                break

    if demand.decoder.is_verified and (count := _fewest_cpu_layers(fits, demand)):
        yield (
            f"It would fit, and run more slowly, with {count} of its {len(demand.decoder.layers)} "
            f"layers on the CPU (--cpu-layers {count})."
        )

    bits_now = demand.bits_per_weight
    tenths = _most(
        range(10 * _LEAST_BITS, math.ceil(10 * bits_now)),
        lambda tenths: fits(replace(demand, weight_scale=tenths / 10 / bits_now)),
    )
    if tenths is None:
        yield "No checkpoint of fewer bits would fit with this context."
    else:
        kind = "An EXL2 checkpoint" if tenths < 40 else "A checkpoint"
        yield f"{kind} of at most {tenths / 10} bits a weight would fit."


def _most(candidates: range, fits: Callable[[int], bool]) -> int | None:
    """Return the last of the candidates that fits, given that all before it do."""
    count = bisect.bisect_left(candidates, True, key=lambda candidate: not fits(candidate))
    return candidates[count - 1] if count else None
