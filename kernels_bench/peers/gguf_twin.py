"""Writes a model's twin for llama.cpp: a GGUF file of random weights in the same shapes.

The twin has the model's matrices. It leaves out biases, and the norms that llama.cpp's nearest
architecture lacks, so llama.cpp never has more to compute than exlkit has.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.families.decoder import Decoder, Experts, Layer, Mlp, Projection
from exlkit.util.errors import ExlkitError
from exlkit.util.extras import import_extra
from kernels_bench.synthetic import token_spellings, weight_std

# Each GGUF type stands against the models below this many bits a weight, scales included.
_TYPE_BY_BITS = (
    (2.9, "Q2_K"),
    (3.9, "Q3_K"),
    (4.95, "Q4_0"),
    (5.9, "Q5_0"),
    (7.5, "Q6_K"),
    (12.0, "Q8_0"),
)
# The K types need rows of a multiple of 256. llama-quantize gives other rows these types.
_FALLBACK_TYPES = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q6_K": "Q8_0"}
# The byte offset of each float16 scale in a block, and its relative size. Q2_K's second scale is
# that of its offsets, and centres the weights on 0.
_BLOCK_SCALES = {
    "Q2_K": {80: 1.0, 82: 1.5},
    "Q3_K": {108: 1.0},
    "Q4_0": {0: 1.0},
    "Q5_0": {0: 1.0},
    "Q6_K": {208: 1.0},
    "Q8_0": {0: 1.0},
}
_CONTEXT_LENGTH = 1 << 17


@dataclass(frozen=True, slots=True)
class _Tensor:
    name: str
    shape: tuple[int, ...]  # with the inputs last
    type_name: str
    std: float | None = None  # None for a norm's weights, which are all 1
    share_read: float = 1.0  # by one decoded token


def like_type(bits_per_weight: float) -> str:
    """Return the name of the GGUF type that is nearest in width to a model's weights."""
    for limit, type_name in _TYPE_BY_BITS:
        if bits_per_weight < limit:
            return type_name
    return "F16"


class Twin:
    """The GGUF file that stands for a model, with its matrices in one type."""

    def __init__(self, decoder: Decoder, type_name: str) -> None:
        self._gguf = import_extra("gguf", "--llama-bench", '".[bench]"')
        self._decoder = decoder
        self._type_name = type_name
        self._architecture = _nearest_architecture(decoder)
        self._tensors = list(self._list_tensors())

    @property
    def file_name(self) -> str:
        """A name that only twins with the same contents share."""
        description = repr((self._tensors, self._metadata())).encode()
        digest = hashlib.sha256(description).hexdigest()[:8]
        return f"{self._architecture}-{self._type_name}-{digest}.gguf"

    @property
    def layer_types(self) -> str:
        """The types that the layers' matrices really have, the most used first: "Q4_0+Q2_K"."""
        candidates = (self._type_name, _FALLBACK_TYPES.get(self._type_name))
        weights: Counter[str] = Counter()
        for tensor in self._tensors:
            if tensor.name.startswith("blk.") and tensor.type_name in candidates:
                weights[tensor.type_name] += math.prod(tensor.shape)
        return "+".join(type_name for type_name, _ in weights.most_common())

    @property
    def weight_bytes(self) -> int:
        """The bytes of weights that one decoded token reads."""
        return round(sum(self._size_of(tensor) * tensor.share_read for tensor in self._tensors))

    def check_context(self, context: int) -> None:
        """Raise if the twin would attend to keys that the model's sliding window skips."""
        window = self._window()
        if window is not None and window < context and self._architecture != "gemma3":
            raise ExlkitError(
                f"{self._decoder.name} has a sliding window of {window} tokens, which its twin for "
                "llama.cpp lacks. Keep -d and -p within it, or leave --llama-bench out."
            )

    def write(self, file: Path) -> None:
        """Write the file, which appears whole or not at all."""
        partial = file.with_suffix(".partial")
        writer = self._gguf.GGUFWriter(partial, self._architecture)
        try:
            for key, value in self._metadata().items():
                add = writer.add_float32 if isinstance(value, float) else writer.add_uint32
                add(f"{self._architecture}.{key}", value)
            self._add_tokenizer(writer)
            for tensor in self._tensors:
                raw_type = self._gguf.GGMLQuantizationType[tensor.type_name]
                # Where the dtype is a float, the writer takes the shape as one of weights.
                dtype = np.dtype(np.float32)
                writer.add_tensor_info(
                    tensor.name, tensor.shape, dtype, self._size_of(tensor), raw_type
                )
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            rng = np.random.default_rng(0)
            for tensor in self._tensors:
                writer.write_tensor_data(self._random_values(rng, tensor))
            writer.close()
            partial.replace(file)
        finally:
            writer.close()
            partial.unlink(missing_ok=True)

    def _window(self) -> int | None:
        windows = (layer.attention.window for layer in self._decoder.layers)
        return min((window for window in windows if window is not None), default=None)

    def _metadata(self) -> dict[str, int | float]:
        decoder = self._decoder
        mlp = decoder.layers[0].mlp
        values: dict[str, int | float] = {
            "block_count": len(decoder.layers),
            "context_length": _CONTEXT_LENGTH,
            "embedding_length": decoder.hidden_size,
            "vocab_size": decoder.vocab_size,
            "attention.head_count": decoder.heads,
            "attention.head_count_kv": decoder.kv_heads,
            "attention.key_length": decoder.head_dim,
            "attention.value_length": decoder.head_dim,
            "attention.layer_norm_epsilon": 1e-5,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.dimension_count": decoder.head_dim,
        }
        if isinstance(mlp, Experts):
            values["expert_count"] = len(mlp.experts)
            values["expert_used_count"] = mlp.top_k
            values["feed_forward_length"] = mlp.experts[0].up.outputs
            values["expert_feed_forward_length"] = mlp.experts[0].up.outputs
            if mlp.shared is not None:
                values["expert_shared_feed_forward_length"] = mlp.shared.up.outputs
        else:
            values["feed_forward_length"] = mlp.up.outputs
        window = self._window()
        if window is not None and self._architecture == "gemma3":
            values["attention.sliding_window"] = window
        return values

    def _add_tokenizer(self, writer: Any) -> None:
        """Give the twin the random models' vocabulary, so that llama-server can run it too."""
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list(token_spellings(self._decoder.vocab_size))
        writer.add_token_merges(["ÿ ÿ"])  # llama.cpp needs one, and UTF-8 never holds this byte
        writer.add_bos_token_id(0)
        writer.add_eos_token_id(1)

    def _list_tensors(self) -> Iterator[_Tensor]:
        decoder = self._decoder
        # As llama-quantize does, keep the head at 6 bits or more.
        head_type = self._type_name if self._type_name in ("Q8_0", "F16") else "Q6_K"
        if decoder.tied_head:
            yield _matrix("token_embd", decoder.head, head_type)
        else:
            yield _matrix("token_embd", decoder.head, self._type_name, share_read=0)
            yield _matrix("output", decoder.head, head_type)
        yield from self._norm("output_norm", decoder.hidden_size)
        for index, layer in enumerate(decoder.layers):
            yield from self._layer_tensors(f"blk.{index}", layer)

    def _layer_tensors(self, prefix: str, layer: Layer) -> Iterator[_Tensor]:
        decoder = self._decoder
        norm_widths = {"attn_norm": decoder.hidden_size, "ffn_norm": decoder.hidden_size}
        if self._architecture in ("gemma3", "qwen3moe"):
            norm_widths |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), decoder.head_dim)
        if self._architecture == "gemma3":
            output_norms = ("post_attention_norm", "post_ffw_norm")
            norm_widths |= dict.fromkeys(output_norms, decoder.hidden_size)
        for name, width in norm_widths.items():
            yield from self._norm(f"{prefix}.{name}", width)

        names = ("attn_q", "attn_k", "attn_v", "attn_output")
        for name, projection in zip(names, layer.attention.projections(), strict=True):
            yield _matrix(f"{prefix}.{name}", projection, self._type_name)

        if isinstance(layer.mlp, Experts):
            yield from self._expert_tensors(prefix, layer.mlp)
            return
        for name, projection in _named_projections(layer.mlp).items():
            yield _matrix(f"{prefix}.{name}", projection, self._type_name)
        if self._architecture == "starcoder2":
            # llama.cpp requires these biases.
            yield _Tensor(f"{prefix}.attn_output.bias", (decoder.hidden_size,), "F32", 0.01)
            yield _Tensor(f"{prefix}.ffn_up.bias", (layer.mlp.up.outputs,), "F32", 0.01)
            yield _Tensor(f"{prefix}.ffn_down.bias", (decoder.hidden_size,), "F32", 0.01)

    def _expert_tensors(self, prefix: str, mixture: Experts) -> Iterator[_Tensor]:
        yield _matrix(f"{prefix}.ffn_gate_inp", mixture.router, "F32")
        count = len(mixture.experts)
        for name, projection in _named_projections(mixture.experts[0]).items():
            expert = _matrix(f"{prefix}.{name}_exps", projection, self._type_name)
            shape = (count, *expert.shape)
            yield _Tensor(expert.name, shape, expert.type_name, expert.std, mixture.top_k / count)
        if mixture.shared is not None:
            gate_shape = (self._decoder.hidden_size,)
            yield _Tensor(f"{prefix}.ffn_gate_inp_shexp.weight", gate_shape, "F32", 0.01)
            for name, projection in _named_projections(mixture.shared).items():
                yield _matrix(f"{prefix}.{name}_shexp", projection, self._type_name)

    def _norm(self, name: str, width: int) -> Iterator[_Tensor]:
        yield _Tensor(f"{name}.weight", (width,), "F32")
        if self._architecture == "starcoder2":
            yield _Tensor(f"{name}.bias", (width,), "F32", 0.01)

    def _size_of(self, tensor: _Tensor) -> int:
        raw_type = self._gguf.GGMLQuantizationType[tensor.type_name]
        block_weights, block_bytes = self._gguf.GGML_QUANT_SIZES[raw_type]
        return int(math.prod(tensor.shape) // block_weights * block_bytes)

    def _random_values(self, rng: np.random.Generator, tensor: _Tensor) -> NDArray[Any]:
        if tensor.std is None:
            return np.ones(tensor.shape, np.float32)
        if tensor.type_name not in _BLOCK_SCALES:
            values = tensor.std * rng.standard_normal(tensor.shape, np.float32)
            return values.astype(np.float16 if tensor.type_name == "F16" else np.float32)

        raw_type = self._gguf.GGMLQuantizationType[tensor.type_name]
        _, block_bytes = self._gguf.GGML_QUANT_SIZES[raw_type]
        size = self._size_of(tensor)
        raw = rng.bit_generator.random_raw(math.ceil(size / 8)).view(np.uint8)
        blocks = raw[:size].reshape(-1, block_bytes)
        # Decoding a few blocks at a scale of 1 shows which scale gives the wanted deviation.
        _set_scales(blocks[:256], tensor.type_name, 1.0)
        unit_std = float(self._gguf.dequantize(blocks[:256], raw_type).std())
        _set_scales(blocks, tensor.type_name, tensor.std / unit_std)
        return blocks


def _nearest_architecture(decoder: Decoder) -> str:
    """Return llama.cpp's name for an architecture that has the model's matrices."""
    if len({type(layer.mlp) for layer in decoder.layers}) > 1:
        raise ExlkitError(
            f"This {decoder.name} mixes dense layers with layers of experts, and so has no twin "
            "for llama.cpp. Leave --llama-bench out."
        )
    layer = decoder.layers[0]
    has_head_norms = layer.attention.query_norm is not None
    if isinstance(layer.mlp, Experts):
        if layer.mlp.shared is not None:
            return "qwen2moe"
        return "qwen3moe" if has_head_norms else "llama"
    if layer.mlp.gate is None:
        return "starcoder2"
    return "gemma3" if has_head_norms and layer.mlp_output_norm is not None else "llama"


def _named_projections(mlp: Mlp) -> dict[str, Projection]:
    projections = {"ffn_gate": mlp.gate, "ffn_up": mlp.up, "ffn_down": mlp.down}
    return {name: projection for name, projection in projections.items() if projection is not None}


def _matrix(name: str, projection: Projection, type_name: str, share_read: float = 1) -> _Tensor:
    if projection.inputs % 256:
        type_name = _FALLBACK_TYPES.get(type_name, type_name)
    shape = (projection.outputs, projection.inputs)
    return _Tensor(f"{name}.weight", shape, type_name, weight_std(projection), share_read)


def _set_scales(blocks: NDArray[np.uint8], type_name: str, scale: float) -> None:
    for offset, factor in _BLOCK_SCALES[type_name].items():
        blocks[:, offset : offset + 2] = np.array([factor * scale], np.float16).view(np.uint8)
