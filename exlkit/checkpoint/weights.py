"""A model's weights by module, checked against its architecture whatever their format."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint.formats import awq, exl2, gptq
from exlkit.checkpoint.formats.quantized import QuantizedWeight
from exlkit.checkpoint.formats.settings import QuantSettings
from exlkit.checkpoint.tensors import FLOATS, INDEX, Tensors, to_float32, weight_files
from exlkit.families.architecture import EMBEDDING, HEAD, Architecture, layer_of
from exlkit.util.errors import ExlkitError, Problems

Format = Literal["exl2", "gptq", "awq", "float"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Linear:
    module: str  # where the tensors are: a tied head names the embedding
    format: Format
    outputs: int
    inputs: int
    bits: int | None  # None for EXL2, whose groups differ
    nbytes: int
    part: slice | None = None  # its outputs, where it is one of several stored as one


class Weights:
    """Making one reads headers alone."""

    def __init__(
        self, tensors: Tensors, architecture: Architecture, settings: QuantSettings
    ) -> None:
        self.tensors, self.settings = tensors, settings
        self.linears: dict[str, Linear] = {}
        table = (architecture.vocab_size, architecture.hidden_size)
        floats: dict[str, tuple[int, ...]] = {EMBEDDING: table}
        if architecture.is_verified:
            floats |= {module: (width,) for module, width in architecture.all_norms().items()}
            shapes = architecture.all_linears()
        else:
            shapes = self._stored_shapes() | {HEAD: table}

        problems = Problems()
        layers = 1 + max((layer_of(name) or 0 for name in tensors.entries), default=0)
        if layers != architecture.layers:
            problems.messages.append(
                f"The weights in {tensors.folder} have {layers} layers, and config.json gives "
                f"{architecture.layers}. A shard may be missing, or the config be another model's."
            )
        for module, shape in floats.items():
            if (layer_of(module) or 0) < layers:
                with problems.collect():
                    tensors.check(f"{module}.weight", FLOATS, *shape)
        for module, shape in shapes.items():
            if (layer_of(module) or 0) < layers:
                with problems.collect():
                    tied = module == HEAD and architecture.tied_head
                    self.linears[module] = self._find(module, *shape, tied=tied)
        problems.messages = _first_of_each_kind(problems.messages)
        problems.raise_any()
        self._split_fused(architecture)

    @property
    def format(self) -> Format:
        formats = (linear.format for linear in self.linears.values())
        return next((one for one in formats if one != "float"), "float")

    @property
    def bits_per_weight(self) -> float:
        """Of the layers' linears, with their scales and indexes."""
        body = [linear for module, linear in self.linears.items() if module != HEAD]
        return 8 * sum(one.nbytes for one in body) / sum(one.outputs * one.inputs for one in body)

    def warnings(self) -> list[str]:
        """From a sample of the modules, so that it is quick at any size."""
        modules = [linear for linear in self.linears.values() if linear.format == "gptq"]
        doubts = (
            gptq.zero_point_doubt(self.tensors, linear.module, linear.bits or 0, self.settings)
            for linear in modules[:14]
        )
        warnings = list(filter(None, doubts))[:1]
        used = {entry.path for entry in self.tensors.entries.values()}
        if unused := [path.name for path in weight_files(self.tensors.folder) if path not in used]:
            warnings.append(f"{', '.join(unused)} is not listed in {INDEX}, and is not used.")
        return warnings

    def read(self, module: str) -> QuantizedWeight | NDArray[Any]:
        """A float weight is [outputs, inputs], in the type that the file has."""
        one = self.linears[module]
        if one.format == "exl2":
            return exl2.read(self.tensors, module, one.outputs)
        if one.format == "float":
            return self.tensors.read(f"{one.module}.weight")[one.part or slice(None)]
        outputs = self.tensors.entries[f"{one.module}.scales"].shape[1]
        if one.format == "gptq":
            weight = gptq.read(self.tensors, one.module, outputs, one.inputs, self.settings)
        else:
            weight = awq.read(self.tensors, one.module, outputs, one.inputs)
        return weight.select(one.part) if one.part else weight

    def decode(self, module: str) -> NDArray[np.float32]:
        weight = self.read(module)
        return weight.decode() if isinstance(weight, QuantizedWeight) else to_float32(weight)

    def bias(self, module: str) -> NDArray[np.float32] | None:
        """Old GPTQ writers store a bias of zeros where the model has none."""
        one = self.linears[module]
        if (name := f"{one.module if one.part else module}.bias") not in self.tensors:
            return None
        bias = to_float32(self.tensors.read(name))[one.part or slice(None)]
        return bias if bias.any() else None

    def norm(self, module: str) -> NDArray[np.float32]:
        return to_float32(self.tensors.read(f"{module}.weight"))

    def embedding(self) -> NDArray[Any]:
        return self.tensors.read(f"{EMBEDDING}.weight")

    def _stored_shapes(self) -> dict[str, tuple[int, int]]:
        """The layers' linears by their tensors alone, for a family that exlkit cannot describe."""
        tensors, shapes = self.tensors, {}
        for name, entry in tensors.entries.items():
            module, _, suffix = name.rpartition(".")
            if layer_of(name) is None or len(entry.shape) != 2 or module.endswith("norm"):
                continue
            rows, columns = tensors.check(name, [entry.dtype], None, None)
            if suffix == "weight":
                shapes[module] = rows, columns
            elif suffix == "q_weight":
                shapes[module] = columns, tensors.check(f"{module}.q_invperm", ["I32"], None)[0]
            elif suffix == "qweight":
                _, outputs = tensors.check(f"{module}.scales", FLOATS, None, None)
                _, zero_words = tensors.check(f"{module}.qzeros", ["I32"], None, None)
                is_awq = columns != outputs
                shapes[module] = outputs, rows if is_awq else rows * outputs // zero_words
        if not shapes:
            raise ExlkitError(f"The weights in {tensors.folder} have no model.layers tensors.")
        return shapes

    def _split_fused(self, architecture: Architecture) -> None:
        """Phi-3 and GLM-4 store several linears as one. EXL2's converter splits them itself."""
        queries, keys = (
            n * architecture.head_dim for n in (architecture.heads, architecture.kv_heads)
        )
        parts = {
            "qkv_proj": {"q_proj": queries, "k_proj": keys, "v_proj": keys},
            "gate_up_proj": dict.fromkeys(["gate_proj", "up_proj"], architecture.intermediate_size),
        }
        for module, fused in list(self.linears.items()):
            block, _, name = module.rpartition(".")
            if fused.format == "exl2" or sum(parts.get(name, {}).values()) != fused.outputs:
                continue
            del self.linears[module]
            start = 0
            for part, outputs in parts[name].items():
                self.linears[f"{block}.{part}"] = replace(
                    fused,
                    outputs=outputs,
                    nbytes=fused.nbytes * outputs // fused.outputs,
                    part=slice(start, start + outputs),
                )
                start += outputs

    def _find(self, module: str, outputs: int, inputs: int, *, tied: bool) -> Linear:
        tensors = self.tensors
        if f"{module}.bias" in tensors:
            tensors.check(f"{module}.bias", FLOATS, outputs)
        kind: Format
        suffixes: tuple[str, ...]
        if f"{module}.q_weight" in tensors:
            exl2.check(tensors, module, outputs, inputs)
            kind, bits, suffixes = "exl2", None, exl2.SUFFIXES
        elif f"{module}.qweight" in tensors:
            suffixes = gptq.SUFFIXES
            packed_shape = tensors.entries[f"{module}.qweight"].shape
            if self.settings.layout == "gemm" or packed_shape == (inputs, outputs // 8):
                awq.check(tensors, module, outputs, inputs)
                kind, bits = "awq", 4
            else:
                kind, bits = "gptq", gptq.check(tensors, module, outputs, inputs)
        elif f"{module}.B" in tensors:
            raise tensors.damaged(f"{module}.B", "is in the marlin layout")
        else:
            module = EMBEDDING if tied and f"{module}.weight" not in tensors else module
            tensors.check(f"{module}.weight", FLOATS, outputs, inputs)
            is_single = tensors.entries[f"{module}.weight"].dtype == "F32"
            kind, bits, suffixes = "float", 32 if is_single else 16, ("weight",)
        names = [f"{module}.{suffix}" for suffix in suffixes]
        nbytes = sum(tensors.entries[name].nbytes for name in names if name in tensors)
        return Linear(
            module=module, format=kind, outputs=outputs, inputs=inputs, bits=bits, nbytes=nbytes
        )


def _first_of_each_kind(problems: list[str]) -> list[str]:
    """A wrong size in the config is wrong in every layer alike."""
    kinds: dict[str, list[str]] = {}
    for problem in problems:
        kinds.setdefault(re.sub(r".*?model\.layers\.\d+", "", problem), []).append(problem)
    return [
        first + f" The same goes for {len(rest)} more layer{'s' * (len(rest) > 1)}." * bool(rest)
        for first, *rest in kinds.values()
    ]
