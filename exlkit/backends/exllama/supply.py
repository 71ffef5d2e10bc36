"""Hands exllamav2's modules their tensors from exlkit's readers, converted one linear at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from exllamav2.headnorm import ExLlamaV2HeadNorm
from exllamav2.linear import ExLlamaV2Linear
from exllamav2.module import ExLlamaV2Module
from numpy.typing import NDArray

from exlkit.backends.exllama.formats import Formats, head_norm_kernel_fits
from exlkit.backends.exllama.repack import as_four_bit_gptq
from exlkit.checkpoint.formats import exl2
from exlkit.checkpoint.formats.quantized import QuantizedWeight
from exlkit.checkpoint.tensors import FLOATS, to_float32
from exlkit.checkpoint.weights import Weights
from exlkit.util.errors import ExlkitError

# exllamav2 tells a module's format by which of these names exists.
_TELLING_SUFFIX = {"exl2": "q_weight", "gptq": "qweight", "fp16": "weight"}


class WeightLoader:
    def __init__(self, weights: Weights, formats: Formats) -> None:
        self._weights, self._formats = weights, formats

    def attach(self, model: Any) -> None:
        """Replaces the file reading of this model's modules, and of no other's."""
        names: list[str] = []
        for module in (leaf for top in model.modules for leaf in _leaves(top)):
            if isinstance(module, ExLlamaV2Linear):
                names += self._prepare_linear(module)
            else:
                self._weights.tensors.check_present(f"{module.key}.weight", FLOATS)
                stored = (f"{module.key}.{suffix}" for suffix in ("weight", "bias"))
                names += [name for name in stored if name in self._weights.tensors]
            if isinstance(module, ExLlamaV2HeadNorm) and not head_norm_kernel_fits(module.head_dim):
                module.forward = partial(_head_norm, module)
            module.load_multi = partial(self._load, module)
        model.config.tensor_file_map = dict.fromkeys(names, "exlkit")

    def _prepare_linear(self, module: Any) -> list[str]:
        linear = self._weights.linears.get(module.key)
        wanted = module.out_features - module.padding, module.in_features
        if linear is None or (linear.outputs, linear.inputs) != wanted:
            found = f"shape {[linear.outputs, linear.inputs]}" if linear else "no weights"
            raise ExlkitError(
                f"In {self._weights.tensors.folder}, {module.key} has {found}, but config.json "
                f"implies {list(wanted)}. Check that they are of the same model."
            )
        module.f_key = module.alt_key = None  # fused and tied weights arrive under its own name
        module.has_bias = self._weights.bias(module.key) is not None
        kernel = self._formats.linears[module.key].kernel
        if kernel == "fp16":  # its padding costs a copy, and is taken off again only for the head
            module.out_features, module.padding = linear.outputs, 0
        suffixes = [_TELLING_SUFFIX[kernel]]
        return [f"{module.key}.{suffix}" for suffix in suffixes + ["bias"] * module.has_bias]

    def _load(
        self, module: Any, key: str, suffixes: list[str], measure: bool = False, cpu: bool = False
    ) -> Any:
        """Stands for `ExLlamaV2Module.load_multi`."""
        placement = self._formats.linears.get(key)
        if measure:
            return placement.nbytes if placement else 0
        if placement is None:
            arrays = {
                one: self._halves(self._weights.tensors.read(f"{key}.{one}"), key)
                for one in suffixes
            }
        else:
            arrays = self._linear(key, placement.kernel)
            if module.has_bias:
                arrays["bias"] = self._halves(self._weights.bias(key), key)
        device = "cpu" if cpu else module.device()
        return {name: torch.from_numpy(values).to(device) for name, values in arrays.items()}

    def _linear(self, key: str, kernel: str) -> dict[str, NDArray[Any]]:
        tensors = self._weights.tensors
        if kernel == "exl2":
            exl2.read_order(tensors, key)  # a kernel would follow a bad one out of bounds
            return {suffix: tensors.read(f"{key}.{suffix}") for suffix in exl2.SUFFIXES}
        weight = self._weights.read(key)
        if not isinstance(weight, QuantizedWeight):
            return {"weight": self._halves(weight, key)}
        if kernel == "gptq":
            return as_four_bit_gptq(weight)
        return {"weight": self._halves(weight.decode(), key)}

    def _halves(self, values: Any, key: str) -> NDArray[np.float16]:
        if values.dtype == np.float16:
            return np.ascontiguousarray(values)
        singles = to_float32(values)
        if max(singles.max(), -singles.min()) > np.finfo(np.float16).max:
            raise ExlkitError(
                f"{key} in {self._weights.tensors.folder} has values beyond 65504, and exllamav2 "
                "computes in FP16. Use the cpu backend."
            )
        halves: NDArray[np.float16] = torch.from_numpy(singles).half().contiguous().numpy()
        return halves


def _leaves(module: Any) -> Iterator[Any]:
    held = (
        one
        for value in vars(module).values()
        for one in (value if isinstance(value, list) else [value])
    )
    children = {id(one): one for one in held if isinstance(one, ExLlamaV2Module)}
    leaves = {id(leaf): leaf for child in children.values() for leaf in _leaves(child)}
    yield from leaves.values() or [module]


def _head_norm(module: Any, states: torch.Tensor) -> torch.Tensor:
    normed = torch.nn.functional.rms_norm(
        states.float(), states.shape[-1:], eps=module.variance_epsilon
    )
    result: torch.Tensor = (normed * module.weight).half()
    return result
