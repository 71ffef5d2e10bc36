"""Says how a model would load, without loading it."""

import dataclasses
from collections.abc import Sequence
from typing import Unpack

from exlkit.backends.exllama.placement import GIB
from exlkit.loading.info import ModelInfo
from exlkit.loading.opening import ModelName, open_model
from exlkit.loading.plan import plan_gpus
from exlkit.loading.settings import LoadKeywords, Settings
from exlkit.util.errors import ExlkitError, short_repr
from exlkit.util.keywords import from_keywords

# The sizes in which cards are commonly sold.
_CARD_SIZES = (6, 8, 11, 12, 16, 24, 32, 40, 48, 80, 96)


def inspect(
    model: ModelName = None, *, bits: float | None = None, **settings: Unpack[LoadKeywords]
) -> ModelInfo:
    """Describe a model as `load` would run it, reading its configs and headers but no weights.

    It takes the same arguments as `load`. With a `gpu_split`, the result has the plan for it.

    For a hub name, no weights are downloaded. For a folder that holds only a config.json with a
    `quantization_config`, the result is an estimate. `bits` asks for an estimate of any model at
    another width: from 2 to 8 bits a weight, or 16. The result's `skipped_checks` says what could
    not be checked.

    Raises:
        CheckpointError: The model, an adapter or the draft model is missing, damaged or not
            supported. Damage inside a tensor's values shows only in `load`.
        ExlkitError: A keyword is wrong, or the model does not fit the `gpu_split`.
    """
    if bits is not None and not _is_width(bits):
        raise ExlkitError(f"bits is {short_repr(bits)}, and should be from 2 to 8, or 16.")
    opened = open_model(model, from_keywords(Settings, settings), needs_weights=False, bits=bits)
    info, chosen = opened.info, opened.settings
    if chosen.gpu_budgets is None:
        return info
    plan = plan_gpus(opened, (int(gib * GIB) for gib in chosen.gpu_budgets))
    return dataclasses.replace(
        plan.applied_to(info),
        warnings=[*info.warnings, *plan.warnings, *_whole_card_warnings(chosen.gpu_budgets)],
    )


def _whole_card_warnings(budgets: Sequence[float]) -> list[str]:
    """Warn of each budget that is probably a card's whole size, all of which is never free."""
    return [
        f"A {gib:g} GB card has less than {gib:g} GiB to give, since the driver, CUDA and any "
        f"display take some. To plan for such a card, give it about {gib * 0.96 - 0.5:.1f}."
        for gib in sorted(set(budgets))
        if gib in _CARD_SIZES
    ]


def _is_width(bits: object) -> bool:
    return isinstance(bits, int | float) and (2 <= bits <= 8 or bits == 16)
