"""Opens and checks everything that `load` is given, without reading any weights."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from exlkit.chat.formatter import ChatFormatter
from exlkit.chat.template_files import find_template
from exlkit.checkpoint.adapters import Adapter
from exlkit.checkpoint.folder import Checkpoint, holds_only_configs
from exlkit.checkpoint.hub import HubName, find_folder, locate
from exlkit.checkpoint.remote import fetch_headers
from exlkit.families.registry import require_verified
from exlkit.loading.info import ModelInfo, describe
from exlkit.loading.settings import Settings
from exlkit.quantize.starter import starter_folder
from exlkit.text.table import TokenTable
from exlkit.util.errors import CheckpointError, ExlkitError, error_context, errors_as, short_repr
from exlkit.util.files import JsonObject
from exlkit.util.progress import ShowProgress

ModelName = str | os.PathLike[str] | None

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class OpenedModel:
    """A model that has passed every check that needs no weights, and is ready for a backend."""

    checkpoint: Checkpoint
    settings: Settings
    chat: ChatFormatter
    info: ModelInfo
    adapters: Mapping[str, Adapter]
    draft: "OpenedModel | None"

    def rope_frequencies(self) -> list[tuple[NDArray[np.float64], float]]:
        """Return the frequencies of each of the model's RoPEs, with the user's scaling applied."""
        ropes = (self.info.rope, *self.checkpoint.ropes[1:])
        return [rope.frequencies(self.info.context) for rope in ropes]


def find_model(model: ModelName, progress: ShowProgress) -> Path:
    """Return a model's folder, downloading it, or making the starter model, if need be."""
    if model is None:
        return starter_folder(progress)
    return find_folder(model, progress)


def open_model(
    model: ModelName, settings: Settings, *, needs_weights: bool = True, bits: float | None = None
) -> OpenedModel:
    """Open a model with its adapters and its draft model. `load` and `inspect` both start here.

    Without `needs_weights` none are downloaded, and the result may be fit only to be described.
    `bits` then replaces the model's weights with an estimate at that width.
    """
    if needs_weights:
        checkpoint = Checkpoint(find_model(model, settings.show_progress))
    else:
        checkpoint = _open_without_weights(model, settings.show_progress, bits)
    if settings.backend == "cpu":
        require_verified(checkpoint.decoder, "The CPU backend")
    _check_cpu_layers(checkpoint, settings)
    with errors_as(CheckpointError):
        # The encoder is built on first use, and a damaged one should not wait for a prompt.
        checkpoint.tokens.encode("")
    chat = ChatFormatter(checkpoint.folder, checkpoint.tokens, settings.chat_template)
    adapters = _open_adapters(checkpoint, settings)
    if settings.chat_template is None:
        _warn_of_adapter_templates(adapters, chat)
    info = describe(checkpoint, chat, settings)
    draft = None
    if settings.draft_model is not None:
        draft = _open_draft(checkpoint, info, settings, needs_weights)
    return OpenedModel(
        checkpoint=checkpoint,
        settings=settings,
        chat=chat,
        info=info,
        adapters=adapters,
        draft=draft,
    )


def _open_without_weights(
    model: ModelName, progress: ShowProgress, bits: float | None
) -> Checkpoint:
    """Open a hub name by its headers, and a folder that has only configs as an estimate."""
    location = starter_folder(progress) if model is None else locate(model)
    if isinstance(location, HubName):
        with errors_as(CheckpointError):
            folder, headers = fetch_headers(location)
        return Checkpoint(folder, headers=headers, estimated=bits is not None, bits=bits)
    estimated = bits is not None or holds_only_configs(location)
    return Checkpoint(location, estimated=estimated, bits=bits)


def _check_cpu_layers(checkpoint: Checkpoint, settings: Settings) -> None:
    if settings.cpu_layers:
        require_verified(checkpoint.decoder, "cpu_layers")
    layers = len(checkpoint.decoder.layers)
    if isinstance(settings.cpu_layers, int) and settings.cpu_layers > layers:
        raise ExlkitError(
            f"cpu_layers is {settings.cpu_layers}, and the model has {layers} layers."
        )


def _open_adapters(checkpoint: Checkpoint, settings: Settings) -> dict[str, Adapter]:
    adapters = {}
    for name, location in settings.adapter_locations.items():
        with error_context("lora"):
            folder = find_model(location, settings.show_progress)
        skips_tower = checkpoint.text_only_class is not None
        adapters[name] = Adapter(folder, checkpoint.decoder, skips_tower=skips_tower)
    return adapters


def _warn_of_adapter_templates(adapters: Mapping[str, Adapter], chat: ChatFormatter) -> None:
    """A trainer saves the template beside an adapter, which may have been taught another one."""
    for adapter in adapters.values():
        with suppress(ExlkitError):  # A damaged file that nothing uses must not stop the load.
            config = JsonObject.read_if_present(adapter.folder / "tokenizer_config.json")
            found = find_template(adapter.folder, config)
            if found and found.text.strip() != (chat.text or "").strip():
                _log.warning(
                    "%s has a chat template that differs from the model's, and is not used. "
                    "To use it, give it as chat_template (--chat-template).",
                    adapter.folder / found.origin,
                )


def _open_draft(
    main: Checkpoint, info: ModelInfo, settings: Settings, needs_weights: bool
) -> OpenedModel:
    """Open the draft model, which takes the main model's context and none of its overrides."""
    draft_settings = Settings(
        backend=settings.backend,
        context=info.context,
        cache_tokens=info.cache_tokens,
        cache_bits=settings.cache_bits,
        threads=settings.threads,
        progress=settings.progress,
    )
    with error_context("draft_model"):
        draft = open_model(settings.draft_model, draft_settings, needs_weights=needs_weights)
    _require_same_tokens(main.tokens, draft.checkpoint.tokens)
    return draft


def _require_same_tokens(main: TokenTable, draft: TokenTable) -> None:
    """Raise unless the ids that both models have mean the same, special tokens aside."""
    shared_ids = set(main.ids()) & set(draft.ids())
    for token in sorted(shared_ids - main.special_ids - draft.special_ids):
        if main.spelling(token) != draft.spelling(token):
            raise CheckpointError(
                f"draft_model has another tokenizer: its token {token} is "
                f"{short_repr(draft.spelling(token))}, and the model's is "
                f"{short_repr(main.spelling(token))}. Choose a small model of the same family."
            )
