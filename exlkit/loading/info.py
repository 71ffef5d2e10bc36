"""What a model is and how it will run, from its headers and configs alone."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from exlkit.backends.exllama.plan import GIB, NOT_PARALLEL, GpuShare, Planner
from exlkit.chat.formatter import ChatFormatter
from exlkit.checkpoint.eos import eos_warnings
from exlkit.checkpoint.folder import Checkpoint
from exlkit.checkpoint.hub import find_folder
from exlkit.families.rope import Rope, with_overrides
from exlkit.generation.options import READ_FROM_MODEL, sampling_defaults
from exlkit.loading.settings import LoadKeywords, Settings
from exlkit.quantize.starter import starter_folder
from exlkit.util.keywords import from_keywords
from exlkit.util.progress import ShowProgress, stderr_is_terminal

ModelName = str | os.PathLike[str] | None

MAX_DEFAULT_CONTEXT = 8192


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelInfo:
    """`sources` gives, for a field, the files or keywords that it came from."""

    path: str
    architecture: str
    takes_images: bool
    format: str  # exl2, gptq, awq or float
    bits_per_weight: float  # of the layers' linears, with their scales and indexes
    weight_bytes: int  # in the files; about what they take in memory
    cache_bytes: int  # at 16 bits
    layers: int
    vocab_size: int
    context: int
    cache_tokens: int
    rope: Rope
    runs_on_cpu: bool
    token_names: dict[int, str]  # of the BOS and EOS ids
    bos_token_id: int | None
    eos_token_ids: list[int]
    chat_eos_token_ids: list[int]
    chat_template: str | None
    sampling_defaults: dict[str, float]
    warnings: list[str]
    sources: dict[str, str]
    gpu_plan: list[GpuShare] | None = None  # where a split was given, or made by `load`


def inspect(model: ModelName = None, **settings: Unpack[LoadKeywords]) -> ModelInfo:
    """Describes a model as `load` would run it, and raises only if it cannot load."""
    chosen = from_keywords(Settings, settings)
    checkpoint, _, info = open_model(model, chosen)
    if chosen.gpu_budgets is None:
        return info
    planner = Planner(checkpoint, chosen.cache_bits)
    budgets = [int(gib * GIB) for gib in chosen.gpu_budgets]
    obstacle = planner.parallel_obstacle(budgets) if chosen.tensor_parallel else None
    arrange = planner.in_parallel if chosen.tensor_parallel and not obstacle else planner.by_layer
    notices = [planner.formats.notice, obstacle and NOT_PARALLEL % obstacle]
    return dataclasses.replace(
        info,
        gpu_plan=arrange(budgets, info.context, info.cache_tokens),
        warnings=[*info.warnings, *filter(None, notices)],
    )


def shows_progress(settings: Settings) -> ShowProgress:
    return stderr_is_terminal() if settings.progress is None else settings.progress


def find_model(model: ModelName, progress: ShowProgress) -> Path:
    return starter_folder(progress) if model is None else find_folder(model, progress is True)


def open_model(model: ModelName, settings: Settings) -> tuple[Checkpoint, ChatFormatter, ModelInfo]:
    folder = find_model(model, shows_progress(settings))
    checkpoint = Checkpoint(folder)
    if settings.backend == "cpu":
        checkpoint.architecture.require_verified("The CPU backend")
    chat = ChatFormatter(folder, checkpoint.tokens, settings.chat_template)
    return checkpoint, chat, _describe(checkpoint, chat, settings)


def _describe(checkpoint: Checkpoint, chat: ChatFormatter, settings: Settings) -> ModelInfo:
    shape, weights = checkpoint.architecture, checkpoint.weights
    rope = with_overrides(
        checkpoint.rope,
        scale=settings.rope_scale,
        alpha=settings.rope_alpha,
        yarn=settings.rope_yarn,
    )
    context = settings.context or _default_context(rope, settings)
    cache_tokens = settings.cache_tokens or context
    eos_ids = {token for ids in checkpoint.eos_by_file.values() for token in ids}
    end_of_turn = set() if chat.end_of_turn is None else {chat.end_of_turn}
    defaults, sampling_warnings = sampling_defaults(checkpoint.generation_config)

    warnings = weights.warnings() + sampling_warnings
    warnings += eos_warnings(checkpoint.eos_by_file, checkpoint.tokens, shape.vocab_size)
    if not shape.is_verified:
        warnings.append(
            f"exlkit has not verified {shape.name}. It runs on GPUs only, as exllamav2 defines it."
        )
    if chat.problem:
        warnings.append(chat.problem)
    if context > rope.scaled_length:
        warnings.append(
            f"A context of {context} is past the {rope.scaled_length} tokens that the model's RoPE "
            f"covers ({rope}), and text there may be poor. rope_yarn or rope_scale extends it."
        )
    return ModelInfo(
        path=str(checkpoint.folder),
        architecture=checkpoint.vision.name if checkpoint.vision else shape.name,
        takes_images=checkpoint.vision is not None,
        format=weights.format,
        bits_per_weight=round(weights.bits_per_weight, 2),
        weight_bytes=sum(entry.nbytes for entry in weights.tensors.entries.values()),
        cache_bytes=4 * shape.layers * shape.kv_heads * shape.head_dim * cache_tokens,
        layers=shape.layers,
        vocab_size=shape.vocab_size,
        context=context,
        cache_tokens=cache_tokens,
        rope=rope,
        runs_on_cpu=shape.is_verified,
        token_names={
            token: name
            for token in (checkpoint.tokens.bos_id, *sorted(eos_ids | end_of_turn))
            if token is not None and (name := checkpoint.tokens.spelling(token))
        },
        bos_token_id=checkpoint.tokens.bos_id,
        eos_token_ids=sorted(eos_ids),
        chat_eos_token_ids=sorted(eos_ids | end_of_turn),
        chat_template=chat.text,
        sampling_defaults=defaults,
        warnings=warnings,
        sources=_sources(checkpoint, chat, settings),
    )


def _default_context(rope: Rope, settings: Settings) -> int:
    # These two would give every short prompt the frequencies of a long one.
    length = rope.unscaled_length if rope.kind in ("dynamic", "longrope") else rope.scaled_length
    return min(length, MAX_DEFAULT_CONTEXT, settings.cache_tokens or length)


def _sources(checkpoint: Checkpoint, chat: ChatFormatter, settings: Settings) -> dict[str, str]:
    tokens, generation = checkpoint.tokens, checkpoint.generation_config
    overrides = ("rope_scale", "rope_yarn", "rope_alpha")
    naming_bos = (one.source for one in (tokens.config, tokens.token_map) if one.has("bos_token"))
    bos_file = next(naming_bos, tokens.vocabulary.source)
    sets_sampling = (
        any(map(generation.has, READ_FROM_MODEL)) or generation.get("do_sample") is False
    )
    weight_files = {entry.path.name for entry in checkpoint.weights.tensors.entries.values()}
    sources: dict[str, list[str | None]] = {
        "architecture": ["config.json"],
        "format": [
            min(weight_files) + " and its other shards" * (len(weight_files) > 1),
            checkpoint.weights.settings.source,
        ],
        "rope": ["config.json", *(name for name in overrides if getattr(settings, name))],
        "context": ["context" if settings.context else "config.json"],
        "bos_token_id": [None if tokens.bos_id is None else Path(bos_file).name],
        "eos_token_ids": [*checkpoint.eos_by_file],
        "chat_eos_token_ids": [*checkpoint.eos_by_file, chat.source],
        "chat_template": [chat.source],
        "sampling_defaults": [generation.file_name if sets_sampling else "exlkit's own"],
    }
    joined = {key: ", ".join(dict.fromkeys(filter(None, names))) for key, names in sources.items()}
    return {key: names for key, names in joined.items() if names}
