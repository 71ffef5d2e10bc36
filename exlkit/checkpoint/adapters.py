"""LoRA adapters as PEFT saves them, checked against the model that they are to change."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint.tensors import FLOATS, Tensors, to_float32
from exlkit.checkpoint.vision import plain_name
from exlkit.families.decoder import Decoder, Experts, Projection, StoredAs, layer_of
from exlkit.util.errors import CheckpointError, errors_as, short_repr
from exlkit.util.files import JsonObject

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

_TENSOR_NAME = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<matrix>[AB])\.weight")
# PEFT matches a target such as q_proj in the vision tower of Gemma 3 or Mistral3 too.
_TOWER_MODULE = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
# PEFT's settings that change what is computed at inference, and what each one makes the adapter.
_UNSUPPORTED_KEYS = {
    "use_dora": "a DoRA adapter",
    "modules_to_save": "an adapter that replaces whole modules",
    "trainable_token_indices": "an adapter that replaces embeddings",
    "lora_bias": "an adapter with biases",
    "use_qalora": "a QA-LoRA adapter",
    "use_bdlora": "a block-diagonal adapter",
    "alora_invocation_tokens": "an activated LoRA adapter",
    "arrow_config": "a router over other adapters",
    "kasa_config": "a KaSA adapter",
    "layer_replication": "an adapter that repeats layers",
    "target_parameters": "an adapter of experts or other bare parameters",
}
# The other ways to initialise an adapter, such as PiSSA, change the base model's weights too.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True, slots=True)
class LowRank:
    """What an adapter adds to a projection's output: b @ (a @ x). Its scale is already in `b`."""

    a: NDArray[np.float32]  # [rank, inputs]
    b: NDArray[np.float32]  # [outputs, rank]


@dataclass(frozen=True, slots=True)
class _Target:
    """The pair of tensors that adapts a projection, which may be part of a fused module."""

    tensor_prefix: str
    outputs: slice
    scale: float


class Adapter:
    """A LoRA adapter for one model. Making one reads its config and headers, and checks them.

    With `skips_tower`, what it holds for a vision tower is left out. That changes no result for a
    model whose tower is never run.

    Attributes:
        ranks: The rank for each projection that it changes, by the name that the decoder gives it.
            It never changes the head, a router or a routed expert.
        parameters: How many values `read` gives for all of those projections together.
    """

    def __init__(self, folder: Path, decoder: Decoder, *, skips_tower: bool = False) -> None:
        self.folder = folder
        self.ranks: dict[str, int] = {}
        self.parameters = 0
        self._targets: dict[str, _Target] = {}
        with errors_as(CheckpointError):
            self._config = _read_config(folder)
            self._tensors = _open_tensors(folder)
            places = _adaptable_modules(decoder)
            modules = self._stored_modules()
            if skips_tower:
                modules = _without_tower(modules) or modules  # one for the tower alone is refused
            for module in modules:
                self._add_module(module, places, decoder)
            self._check_depth(decoder)

    def read(self, name: str) -> LowRank:
        """Read the matrices for one of the projections in `ranks`."""
        target = self._targets[name]
        with errors_as(CheckpointError):
            a = to_float32(self._tensors.read(f"{target.tensor_prefix}.lora_A.weight"))
            b = to_float32(self._tensors.read(f"{target.tensor_prefix}.lora_B.weight"))
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise CheckpointError(
                f"{self.folder / WEIGHTS_FILE} has NaN or infinite values for {name}. "
                "Its training diverged, or the file is damaged."
            )
        return LowRank(a, b[target.outputs] * np.float32(target.scale))

    def _stored_modules(self) -> list[str]:
        """Return PEFT's name for each module that has tensors, and refuse any other tensor."""
        modules = set()
        for name in self._tensors.entries:
            match = _TENSOR_NAME.fullmatch(name)
            if match is None:
                raise CheckpointError(
                    f"{self.folder / WEIGHTS_FILE} holds {short_repr(name, 200)}, which is not a "
                    "LoRA matrix of a linear. Merge the adapter into its base model instead."
                )
            modules.add(match["module"])
        if not modules:
            raise CheckpointError(f"{self.folder / WEIGHTS_FILE} holds no tensors.")
        return sorted(modules)

    def _add_module(
        self, module: str, places: dict[str, list[tuple[Projection, StoredAs]]], decoder: Decoder
    ) -> None:
        """Check one module's pair of tensors, and record it for each projection in the module."""
        projections = places.get(plain_name(module))
        if projections is None:
            raise self._unadaptable(plain_name(module), decoder)
        prefix = f"base_model.model.{module}"
        a_shape = self._tensors.check_present(f"{prefix}.lora_A.weight", FLOATS).shape
        b_shape = self._tensors.check_present(f"{prefix}.lora_B.weight", FLOATS).shape
        rank = _pattern_value(self._config, "rank_pattern", module, "r").get_int("r")
        alpha = _pattern_value(self._config, "alpha_pattern", module, "lora_alpha")
        divisor = math.sqrt(rank) if self._config.get_bool("use_rslora", False) else rank
        scale = alpha.get_positive("lora_alpha") / divisor

        for projection, place in projections:
            if (a_shape[1:], b_shape[:1]) != ((projection.inputs,), (place.outputs,)):
                raise self._for_another_base(
                    f"its matrices for {module} have shapes {list(a_shape)} and {list(b_shape)}, "
                    f"and that module has {projection.inputs} inputs and {place.outputs} outputs"
                )
            if (a_shape[:1], b_shape[1:]) != ((rank,), (rank,)):
                raise CheckpointError(
                    f"{self._config.source} gives {module} a rank of {rank}, but its matrices have "
                    f"shapes {list(a_shape)} and {list(b_shape)}. Use the config that was saved "
                    "with them."
                )
            outputs = slice(place.first_output, place.first_output + projection.outputs)
            self._targets[projection.name] = _Target(prefix, outputs, scale)
            self.ranks[projection.name] = rank
            self.parameters += rank * (projection.inputs + projection.outputs)

    def _check_depth(self, decoder: Decoder) -> None:
        """Raise if an adapter that is meant for every layer has fewer layers than the model."""
        config = self._config
        targets = config.get("target_modules")
        if targets == "all-linear":
            targets = []
        names_layers = not isinstance(targets, list) or any(
            re.search(r"\d\.", str(target)) for target in targets
        )
        if names_layers or config.has("layers_to_transform") or config.has("exclude_modules"):
            return
        # A mixture of experts may lack the targeted MLP in its last layers.
        suffixes = {name.split(".", 3)[3] for name in self.ranks}
        for projection in decoder.layers[-1].projections():
            if projection.name.split(".", 3)[3] in suffixes and projection.name not in self.ranks:
                layers = 1 + max(layer_of(name) or 0 for name in self.ranks)
                raise self._for_another_base(
                    f"it adapts {layers} layers, and the model has {len(decoder.layers)}"
                )

    def _unadaptable(self, module: str, decoder: Decoder) -> CheckpointError:
        known_names = set()
        for projection in decoder.projections():
            known_names.add(projection.name)
            if projection.stored_as is not None:
                known_names.add(projection.stored_as.name)
        if module in known_names or layer_of(module) is None:
            return CheckpointError(
                f"{self.folder} adapts {short_repr(module, 200)}. exlkit adapts the attention and "
                "the dense MLPs of the text model, and not its head, routers, routed experts or "
                "vision tower. Merge the adapter into its base model instead."
            )
        return self._for_another_base(f"it adapts {module}, which {decoder.name} does not have")

    def _for_another_base(self, evidence: str) -> CheckpointError:
        base = self._config.get("base_model_name_or_path")
        advice = f"It was trained on {short_repr(base, 200)}" if base else "Find its base model"
        return CheckpointError(
            f"The adapter in {self.folder} is for another base model: {evidence}. "
            f"{advice}; load it over that model or a quantisation of it."
        )


def _read_config(folder: Path) -> JsonObject:
    """Read an adapter's config, and refuse by name whatever is not plain LoRA."""
    if not (folder / CONFIG_FILE).exists():
        raise CheckpointError(
            f"{folder} has no {CONFIG_FILE}. Give the folder that PEFT saved the adapter in."
        )
    config = JsonObject.read(folder / CONFIG_FILE)
    refusals = {key: kind for key, kind in _UNSUPPORTED_KEYS.items() if config.get(key)}
    if config.get_str("peft_type", "LORA") != "LORA":
        refusals = {"peft_type": "another kind of adapter than LoRA"}
    if config.get_str("bias", "none") != "none":
        refusals["bias"] = "an adapter that replaces biases"
    if config.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS:
        refusals["init_lora_weights"] = "an adapter for base weights that its training changed"
    for key, kind in refusals.items():
        raise CheckpointError(
            f"{config.source} has {key} {short_repr(config.get(key))}, which makes it {kind}. "
            "exlkit runs plain LoRA and rsLoRA. Merge this adapter into its base model with PEFT, "
            "and quantise the result."
        )
    return config


def _open_tensors(folder: Path) -> Tensors:
    if (folder / WEIGHTS_FILE).exists():
        return Tensors([folder / WEIGHTS_FILE])
    advice = "Download it again."
    if (folder / "adapter_model.bin").exists():
        advice = "Its adapter_model.bin is a pickle, which can run code. Save it again with PEFT."
    raise CheckpointError(f"{folder} has no {WEIGHTS_FILE}. {advice}")


def _without_tower(modules: list[str]) -> list[str]:
    return [module for module in modules if not _TOWER_MODULE.match(module)]


def _adaptable_modules(decoder: Decoder) -> dict[str, list[tuple[Projection, StoredAs]]]:
    """Return the projections in each module that an adapter may name, with their places in it."""
    modules: dict[str, list[tuple[Projection, StoredAs]]] = {}
    for layer in decoder.layers:
        projections = list(layer.attention.projections())
        dense_mlp = layer.mlp.shared if isinstance(layer.mlp, Experts) else layer.mlp
        if dense_mlp is not None:
            projections += dense_mlp.projections()
        for projection in projections:
            for place in (StoredAs(projection.name, projection.outputs), projection.stored_as):
                if place is not None:
                    modules.setdefault(place.name, []).append((projection, place))
    return modules


def _pattern_value(config: JsonObject, table: str, module: str, key: str) -> JsonObject:
    """Return an object whose `key` is its value for this module.

    As in PEFT, that is the value of the first pattern in `table` that matches the end of the
    module's name, or else the config's own.
    """
    for pattern, value in config.get_object(table).values.items():
        try:
            matches = re.fullmatch(rf"(.*\.)?({pattern})", module)
        except re.error:
            raise config.invalid(table, "a table whose keys are regular expressions") from None
        if matches:
            return JsonObject(f"{config.source}, {table}", {key: value})
    return JsonObject(config.source, {key: config.get(key, 8)})  # PEFT's default for both keys
