"""What a model is and how it will run, from its headers and configs alone."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from exlkit.backends.exllama.memory import CacheSize, cache_bytes
from exlkit.backends.exllama.placement import GpuShare
from exlkit.chat.formatter import ChatFormatter
from exlkit.checkpoint.eos import eos_warnings
from exlkit.checkpoint.folder import Checkpoint
from exlkit.checkpoint.vision import tower_names
from exlkit.families.decoder import Decoder
from exlkit.families.rope import Rope, with_overrides
from exlkit.generation.generation_config import SAMPLING_FIELDS, sampling_defaults
from exlkit.loading.settings import Settings

MAX_DEFAULT_CONTEXT = 8192


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelInfo:
    """What `inspect` returns, and what a loaded model has as `info`.

    Attributes:
        path: The folder that the files are in.
        architecture: The model's class in transformers, such as "LlamaForCausalLM".
        takes_images: Whether exlkit can give the model images.
        format: "exl2", "gptq", "awq", "compressed-tensors" or "float".
        bits_per_weight: The mean over the layers' linears, counting their scales and indexes.
        weight_bytes: The size of the weights in the files, which is about their size in memory.
        cache_bytes: The size of the cache of keys and values, at the `cache_bits` that was given.
        layers: The number of decoder layers.
        vocab_size: The number of logits in a row, which may exceed the tokenizer's tokens.
        context: The most tokens that a prompt and its reply may have together.
        cache_tokens: The size of the cache that all requests share.
        rope: The position embedding, with any scaling that a keyword gave.
        runs_on_cpu: False for a family that only exllamav2 knows.
        token_names: How the vocabulary spells the BOS and EOS ids.
        bos_token_id: The BOS token, whether or not prompts get one.
        eos_token_ids: The ids that end a reply to a raw prompt.
        chat_eos_token_ids: Those, and the token with which the template ends a turn.
        chat_template: The Jinja text of the template, if the model has one.
        sampling_defaults: The sampling options of a request that gives none.
        warnings: What looks wrong in the files or the keywords, without stopping the load.
        sources: For a field's name, the files or keywords that its value came from.
        gpu_plan: Each GPU's share, where `gpu_split` was given or `load` has made a split.
        cpu_layers: How many of the first layers that plan leaves to the CPU.
        adapters: The names of the LoRA adapters. One that was given no name is "default".
        is_estimate: Whether the format and the sizes were worked out from the config alone.
        image_token_id: The placeholder that stands for an image in a prompt, if it takes images.
        skipped_checks: What `inspect` could not check, because it had no weights or no vocabulary.
    """

    path: str
    architecture: str
    takes_images: bool
    format: str
    bits_per_weight: float
    weight_bytes: int
    cache_bytes: int
    layers: int
    vocab_size: int
    context: int
    cache_tokens: int
    rope: Rope
    runs_on_cpu: bool
    token_names: dict[int, str]
    bos_token_id: int | None
    eos_token_ids: list[int]
    chat_eos_token_ids: list[int]
    chat_template: str | None
    sampling_defaults: dict[str, float]
    warnings: list[str]
    sources: dict[str, str]
    gpu_plan: list[GpuShare] | None = None
    adapters: list[str] = field(default_factory=list)
    is_estimate: bool = False
    skipped_checks: list[str] = field(default_factory=list)
    cpu_layers: int = 0
    image_token_id: int | None = None


def describe(checkpoint: Checkpoint, chat: ChatFormatter, settings: Settings) -> ModelInfo:
    """Settle what the files and the keywords together mean."""
    decoder = checkpoint.decoder
    rope = with_overrides(
        checkpoint.rope,
        scale=settings.rope_scale,
        alpha=settings.rope_alpha,
        yarn=settings.rope_yarn,
    )
    context = settings.context or _default_context(rope, settings)
    cache_tokens = settings.cache_tokens or context
    cache = CacheSize(context=context, tokens=cache_tokens, bits=settings.cache_bits)
    eos_ids = {token for ids in checkpoint.eos_by_file.values() for token in ids}
    chat_eos_ids = eos_ids if chat.end_of_turn is None else eos_ids | {chat.end_of_turn}
    defaults, sampling_warnings = sampling_defaults(checkpoint.generation_config, context)
    return ModelInfo(
        path=str(checkpoint.folder),
        architecture=_class_name(checkpoint),
        takes_images=checkpoint.vision is not None,
        image_token_id=None if checkpoint.vision is None else checkpoint.vision.image_token_id,
        format=checkpoint.weights.format,
        bits_per_weight=round(checkpoint.weights.bits_per_weight, 2),
        weight_bytes=_weight_bytes(checkpoint),
        cache_bytes=_cache_bytes(decoder, cache),
        layers=len(decoder.layers),
        vocab_size=decoder.vocab_size,
        context=context,
        cache_tokens=cache_tokens,
        rope=rope,
        runs_on_cpu=decoder.is_verified,
        token_names=_token_names(checkpoint, [checkpoint.tokens.bos_id, *sorted(chat_eos_ids)]),
        bos_token_id=checkpoint.tokens.bos_id,
        eos_token_ids=sorted(eos_ids),
        chat_eos_token_ids=sorted(chat_eos_ids),
        chat_template=chat.text,
        sampling_defaults=defaults,
        warnings=[*sampling_warnings, *_warnings(checkpoint, chat, rope, context)],
        sources=_sources(checkpoint, chat, settings),
        adapters=list(settings.adapter_locations),
        is_estimate=checkpoint.is_estimated,
        skipped_checks=_skipped_checks(checkpoint),
    )


def _skipped_checks(checkpoint: Checkpoint) -> list[str]:
    skipped = []
    if checkpoint.is_estimated:
        skipped.append("the weights, whose sizes are estimated from config.json")
        if checkpoint.vision is not None and not tower_names(checkpoint.weights.tensors.entries):
            skipped.append("the vision tower, whose memory is not counted")
    elif not checkpoint.weights.tensors.has_values:
        skipped.append("that the files of weights are whole, since only their headers were read")
        if checkpoint.weights.format == "gptq":
            skipped.append("that the zero points fit the GPTQ version in the config")
    if not checkpoint.tokens.has_vocabulary:
        skipped.append("the tokenizer and the EOS tokens, since no vocabulary file was read")
    return skipped


def _class_name(checkpoint: Checkpoint) -> str:
    """Return the class of the whole model, which for one with images is not the decoder's."""
    if checkpoint.vision is not None:
        return checkpoint.vision.name
    return checkpoint.text_only_class or checkpoint.decoder.name


def _weight_bytes(checkpoint: Checkpoint) -> int:
    """Return the size of the stored tensors, less those of a vision tower that is never run."""
    entries = checkpoint.weights.tensors.entries
    skipped = set(tower_names(entries)) if checkpoint.text_only_class else set()
    return sum(entry.nbytes for name, entry in entries.items() if name not in skipped)


def _cache_bytes(decoder: Decoder, cache: CacheSize) -> int:
    layers = len(decoder.layers)
    if cache.bits < 16:  # Its scales are counted as on a GPU, where they take a little more.
        return cache_bytes(decoder, layers, decoder.kv_heads, cache)
    # The CPU also stores two steps for each head, which add a few percent that this leaves out.
    values_per_token = 2 * layers * decoder.kv_heads * decoder.head_dim
    return 2 * values_per_token * cache.tokens


def _default_context(rope: Rope, settings: Settings) -> int:
    # At their scaled length, these two would give a short prompt the frequencies of a long one.
    length = rope.unscaled_length if rope.kind in ("dynamic", "longrope") else rope.scaled_length
    return min(length, MAX_DEFAULT_CONTEXT, settings.cache_tokens or length)


def _token_names(checkpoint: Checkpoint, token_ids: Iterable[int | None]) -> dict[int, str]:
    names = {}
    for token in token_ids:
        if token is not None and (spelling := checkpoint.tokens.spelling(token)):
            names[token] = spelling
    return names


def _warnings(checkpoint: Checkpoint, chat: ChatFormatter, rope: Rope, context: int) -> list[str]:
    decoder = checkpoint.decoder
    warnings = checkpoint.weights.warnings()
    if checkpoint.tokens.has_vocabulary:
        warnings += eos_warnings(checkpoint.eos_by_file, checkpoint.tokens, decoder.vocab_size)
    if not decoder.is_verified:
        warnings.append(
            f"exlkit has not verified {decoder.name}. "
            "It runs on GPUs only, as exllamav2 defines it."
        )
    if chat.problem:
        warnings.append(chat.problem)
    if context > rope.scaled_length:
        warnings.append(
            f"A context of {context} is past the {rope.scaled_length} tokens that the model's RoPE "
            f"covers ({rope}), and text there may be poor. rope_yarn or rope_scale extends it."
        )
    return warnings


def _sources(checkpoint: Checkpoint, chat: ChatFormatter, settings: Settings) -> dict[str, str]:
    """Return the files or keywords behind each field that has any."""
    rope_keywords = [
        name for name in ("rope_scale", "rope_yarn", "rope_alpha") if getattr(settings, name)
    ]
    sources: dict[str, list[str | None]] = {
        "architecture": ["config.json"],
        "format": [_weights_source(checkpoint), checkpoint.weights.settings.source],
        "rope": ["config.json", *rope_keywords],
        "context": ["context" if settings.context else "config.json"],
        "bos_token_id": [_bos_source(checkpoint)],
        "eos_token_ids": [*checkpoint.eos_by_file],
        "chat_eos_token_ids": [*checkpoint.eos_by_file, chat.source],
        "chat_template": [chat.source],
        "sampling_defaults": [_sampling_source(checkpoint)],
    }
    joined = {}
    for field_name, names in sources.items():
        distinct_names = dict.fromkeys(name for name in names if name)
        if distinct_names:
            joined[field_name] = ", ".join(distinct_names)
    return joined


def _weights_source(checkpoint: Checkpoint) -> str:
    files = {entry.path.name for entry in checkpoint.weights.tensors.entries.values()}
    return f"{min(files)} and its other shards" if len(files) > 1 else min(files)


def _bos_source(checkpoint: Checkpoint) -> str | None:
    tokens = checkpoint.tokens
    if tokens.bos_id is None:
        return None
    for file in (tokens.config, tokens.token_map):
        if file.has("bos_token"):
            return file.file_name
    return Path(tokens.vocabulary.source).name


def _sampling_source(checkpoint: Checkpoint) -> str:
    generation = checkpoint.generation_config
    if any(map(generation.has, SAMPLING_FIELDS)) or generation.get("do_sample") is False:
        return generation.file_name
    return "exlkit's own"
