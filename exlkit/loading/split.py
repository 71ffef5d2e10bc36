"""Divides a model among GPUs, by layer or in tensor parallel, whether or not it fits."""

import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from exlkit.backends.exllama.memory import CacheSize, Footprint, cache_bytes
from exlkit.backends.exllama.placement import GpuShare, Shard, shard_of
from exlkit.families.decoder import Decoder

# The bytes that each usable GPU may hold, by its index.
Budgets = Mapping[int, int]

# Balancing stops when the GPUs' spare memory is equal to within this many bytes.
_BALANCE_STEP = 4096


@dataclass(frozen=True, slots=True, kw_only=True)
class Demand:
    """All that is to be placed on the GPUs."""

    decoder: Decoder
    footprint: Callable[[Shard], Footprint]
    cache: CacheSize
    bits_per_weight: float
    cpu_layers: int = 0
    draft: "Demand | None" = None
    vision_bytes: int = 0
    # Multiplies the layers' weights, to try a checkpoint of another width.
    weight_scale: float = 1.0


def shortfall(shares: list[GpuShare]) -> int:
    """Return how many bytes the GPUs lack together."""
    return sum(max(0, share.total_bytes - share.budget_bytes) for share in shares)


def split_by_layer(demand: Demand, budgets: Budgets) -> list[GpuShare]:
    """Give whole layers to the fewest GPUs, in order, and leave each about as much to spare."""
    empty_shares = _empty_shares(demand, budgets)
    filled = _fill(demand, empty_shares, spare_bytes=0)
    if len(filled) == 1 or shortfall(filled):
        return filled
    devices = {share.device for share in filled}
    in_use = [share for share in empty_shares if share.device in devices]

    def is_too_much(spare_bytes: int) -> bool:
        """Return whether the last GPU has less to spare, when the others keep this much."""
        shares = _fill(demand, in_use, spare_bytes)
        if len(shares) < len(filled) or shortfall(shares):
            return True
        return shares[-1].budget_bytes - shares[-1].total_bytes < spare_bytes

    candidates = range(0, max(budgets.values()), _BALANCE_STEP)
    most_spare = candidates[bisect.bisect_left(candidates, True, key=is_too_much) - 1]
    return _fill(demand, in_use, most_spare)


def split_in_parallel(demand: Demand, budgets: Budgets) -> list[GpuShare]:
    """Give every GPU a part of each layer.

    The parts are equal if that fits, since the slowest GPU sets the pace. Otherwise KV heads move
    from the fullest GPU to the emptiest, for as long as that helps.
    """
    empty_shares = _empty_shares(demand, budgets)
    even, extra = divmod(demand.decoder.kv_heads, len(empty_shares))
    counts = [even + 1 if index < extra else even for index in range(len(empty_shares))]
    shares = _divide(demand, empty_shares, counts)
    while shortfall(shares):
        spare = [share.budget_bytes - share.total_bytes for share in shares]
        counts[spare.index(min(spare))] -= 1
        counts[spare.index(max(spare))] += 1
        if min(counts) == 0:
            break
        moved = _divide(demand, empty_shares, counts)
        if shortfall(moved) >= shortfall(shares):
            break
        shares = moved
    return shares


def _empty_shares(demand: Demand, budgets: Budgets) -> list[GpuShare]:
    """Return a share without layers for each GPU. The draft and the tower take the roomiest."""
    shares = [
        GpuShare(
            device=device,
            first_layer=demand.cpu_layers,
            layers=0,
            has_head=False,
            weight_bytes=0,
            cache_bytes=0,
            scratch_bytes=0,
            budget_bytes=budget,
        )
        for device, budget in budgets.items()
    ]

    def roomiest() -> int:
        spare = [share.budget_bytes - share.total_bytes for share in shares]
        return spare.index(max(spare))

    if demand.draft is not None:
        draft = replace(demand.draft, cache=demand.cache)
        whole = _holding(draft, shares[0], 0, len(draft.decoder.layers) + 1)
        index = roomiest()
        shares[index] = replace(shares[index], draft_bytes=whole.total_bytes)
    index = roomiest()
    shares[index] = replace(shares[index], vision_bytes=demand.vision_bytes)
    return shares


def _fill(demand: Demand, empty_shares: list[GpuShare], spare_bytes: int) -> list[GpuShare]:
    """Fill the GPUs in order, each until it has only `spare_bytes` left.

    A GPU takes one layer if that fits at all. The last takes all that is left, even if it does not.
    """
    first = demand.cpu_layers
    last_end = len(demand.decoder.layers) + 1
    shares = []
    for empty in empty_shares:
        end = last_end
        if empty is not empty_shares[-1]:
            end = _fitting_end(demand, empty, first, spare_bytes)
            if end == first:
                end = min(first + 1, _fitting_end(demand, empty, first, 0))
        if end > first:
            shares.append(_holding(demand, empty, first, end))
        elif empty.total_bytes:
            shares.append(empty)
        first = end
    return shares


def _fitting_end(demand: Demand, empty: GpuShare, first: int, spare_bytes: int) -> int:
    """Return the end of the longest run of layers from `first` that leaves this much to spare."""
    ends = range(first + 1, len(demand.decoder.layers) + 2)
    return first + bisect.bisect_right(
        ends,
        empty.budget_bytes - spare_bytes,
        key=lambda end: _holding(demand, empty, first, end).total_bytes,
    )


def _divide(demand: Demand, empty_shares: list[GpuShare], counts: list[int]) -> list[GpuShare]:
    shares = []
    for index, (empty, count) in enumerate(zip(empty_shares, counts, strict=True)):
        part = replace(empty, first_kv_head=sum(counts[:index]), kv_heads=count)
        shares.append(_holding(demand, part, demand.cpu_layers, len(demand.decoder.layers) + 1))
    return shares


def _holding(demand: Demand, empty: GpuShare, first: int, end: int) -> GpuShare:
    """Return a share that holds the layers from `first` to `end`. The head counts as one more."""
    decoder = demand.decoder
    footprint = demand.footprint(shard_of(empty, decoder.kv_heads))
    has_head = end > len(decoder.layers)
    layers = min(end, len(decoder.layers)) - first
    weight_bytes = round(demand.weight_scale * footprint.layer_bytes(first, first + layers))
    if has_head:
        weight_bytes += footprint.head_bytes
    return replace(
        empty,
        first_layer=first,
        layers=layers,
        has_head=has_head,
        weight_bytes=weight_bytes,
        cache_bytes=cache_bytes(decoder, layers, footprint.kv_heads, demand.cache),
        scratch_bytes=footprint.scratch_bytes(layers > 0, has_head, demand.cache),
    )
