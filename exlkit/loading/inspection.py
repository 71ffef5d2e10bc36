"""Says how a model would load, without loading it."""

import dataclasses
from typing import Unpack

from exlkit.backends.exllama.plan import GIB, NOT_PARALLEL, Planner
from exlkit.loading.info import ModelInfo
from exlkit.loading.opening import ModelName, open_model
from exlkit.loading.settings import LoadKeywords, Settings
from exlkit.util.keywords import from_keywords


def inspect(model: ModelName = None, **settings: Unpack[LoadKeywords]) -> ModelInfo:
    """Describe a model as `load` would run it, reading its configs and headers but no weights.

    It takes the same arguments as `load`. With a `gpu_split`, the result has the plan for it.

    Raises:
        CheckpointError: The model, an adapter or the draft model is missing, damaged or not
            supported. Damage inside a tensor's values shows only in `load`.
        ExlkitError: A keyword is wrong, or the model does not fit the `gpu_split`.
    """
    opened = open_model(model, from_keywords(Settings, settings))
    info, chosen = opened.info, opened.settings
    if chosen.gpu_budgets is None:
        return info
    planner = Planner(opened.checkpoint, chosen.cache_bits)
    budgets = [int(gib * GIB) for gib in chosen.gpu_budgets]
    obstacle = planner.parallel_obstacle(budgets) if chosen.tensor_parallel else None
    arrange = planner.in_parallel if chosen.tensor_parallel and not obstacle else planner.by_layer
    notices = [planner.formats.notice, obstacle and NOT_PARALLEL % obstacle]
    return dataclasses.replace(
        info,
        gpu_plan=arrange(budgets, info.context, info.cache_tokens),
        warnings=[*info.warnings, *filter(None, notices)],
    )
