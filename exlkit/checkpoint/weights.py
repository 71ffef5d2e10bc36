"""A model's weights by module, checked against its architecture whatever their format."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint import awq, exl2, gptq
from exlkit.checkpoint.architecture import EMBEDDING, HEAD, Architecture, layer_of
from exlkit.checkpoint.quantized import QuantizedWeight
from exlkit.checkpoint.settings import QuantSettings
from exlkit.checkpoint.tensors import FLOATS, Tensors, to_float32
from exlkit.errors import ExlkitError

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

    def __init__(self, folder: Path, architecture: Architecture, settings: QuantSettings) -> None:
        self.tensors = Tensors.in_folder(folder)
        self.settings = settings
        table = (architecture.vocab_size, architecture.hidden_size)
        self.tensors.check(f"{EMBEDDING}.weight", FLOATS, *table)
        if architecture.is_verified:
            for module, width in architecture.all_norms().items():
                self.tensors.check(f"{module}.weight", FLOATS, width)
            shapes = architecture.all_linears()
        else:
            shapes = self._stored_shapes() | {HEAD: table}
        self.linears = {
            module: self._find(module, *shape, tied=module == HEAD and architecture.tied_head)
            for module, shape in shapes.items()
        }
        self._split_fused(architecture)
        if any((layer_of(name) or 0) >= architecture.layers for name in self.tensors.entries):
            raise ExlkitError(
                f"The weights in {folder} have more layers than the {architecture.layers} that "
                "config.json gives. Check that the config and the weights are of the same model."
            )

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
        return list(filter(None, doubts))[:1]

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
