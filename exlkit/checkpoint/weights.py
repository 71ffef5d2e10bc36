"""A model's weights by module, checked against its `Decoder` whatever their format."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint.formats import awq, compressed_tensors, exl2, gptq
from exlkit.checkpoint.formats.quantized import QuantizedWeight
from exlkit.checkpoint.formats.reader import Format, Reader, StoredLinear
from exlkit.checkpoint.formats.settings import QuantSettings
from exlkit.checkpoint.tensors import FLOATS, INDEX, Tensors, to_float32, weight_files
from exlkit.families.decoder import EMBEDDING, HEAD, Decoder, Norm, Projection, StoredAs, layer_of
from exlkit.util.errors import CheckpointError, Problems

# AWQ comes before GPTQ, which would recognise its tensors too.
_READERS: tuple[Reader, ...] = (exl2, awq, gptq, compressed_tensors)
_READER_BY_FORMAT = {reader.FORMAT: reader for reader in _READERS}
_MARLIN_SUFFIX = "B"
# Whichever format a linear is in, it has a tensor with one of these suffixes.
_MAIN_SUFFIXES = ("weight", _MARLIN_SUFFIX, *(reader.SUFFIXES[0] for reader in _READERS))
# The linears whose zero points are examined, so that inspecting is quick at any size.
_SAMPLED_LINEARS = 14


@dataclass(frozen=True, slots=True, kw_only=True)
class Linear:
    """Where and how a checkpoint stores one of the decoder's projections."""

    module: str  # where its tensors are: a tied head names the embedding
    format: Format
    outputs: int
    inputs: int
    bits: int | None  # None for EXL2, whose groups differ
    groups: int | None  # None for floats
    nbytes: int
    stored_outputs: int  # those of `module`, which may fuse several projections
    part: slice | None = None  # its outputs among them, if it does


class Weights:
    """The weights of a decoder. Making one checks every shape, and reads only headers.

    `linears` has an entry for each projection, under the name that the decoder gives it.
    """

    def __init__(self, tensors: Tensors, decoder: Decoder, settings: QuantSettings) -> None:
        self.tensors = tensors
        self.settings = settings
        self.linears: dict[str, Linear] = {}
        self._decoder = decoder

        problems = Problems()
        stored_layers = 1 + max((layer_of(name) or 0 for name in tensors.entries), default=0)
        if stored_layers != len(decoder.layers):
            problems.messages.append(
                f"The weights in {tensors.folder} have {stored_layers} layers, and config.json "
                f"gives {len(decoder.layers)}. A shard may be missing, or the config be another "
                "model's."
            )
        with problems.collect():
            tensors.check(f"{EMBEDDING}.weight", FLOATS, decoder.vocab_size, decoder.hidden_size)
        # Layers that the files lack have been reported, and each of their tensors would be noise.
        layers = decoder.layers[:stored_layers]
        for norm in (*(norm for layer in layers for norm in layer.norms()), decoder.final_norm):
            with problems.collect():
                self._check_norm(norm)
        for projection in (*(p for layer in layers for p in layer.projections()), decoder.head):
            with problems.collect():
                self.linears[projection.name] = self._find(projection)
        with problems.collect():
            self._refuse_scaled_activations()
        problems.messages = _first_of_each_kind(problems.messages)
        problems.raise_any()

    @property
    def format(self) -> Format:
        """The format of the first quantised linear, or "float" if there is none."""
        for linear in self.linears.values():
            if linear.format != "float":
                return linear.format
        return "float"

    @property
    def bits_per_weight(self) -> float:
        """The mean size of a weight in the layers' linears, counting scales and indexes."""
        body = [linear for name, linear in self.linears.items() if name != HEAD]
        total_bytes = sum(linear.nbytes for linear in body)
        total_weights = sum(linear.outputs * linear.inputs for linear in body)
        return 8 * total_bytes / total_weights

    def warnings(self) -> list[str]:
        """Return a sentence for each sign that the files will not be read as they were meant."""
        if not self.tensors.has_values:
            return []
        warnings = []
        gptq_linears = [linear for linear in self.linears.values() if linear.format == "gptq"]
        for linear in gptq_linears[:_SAMPLED_LINEARS]:
            if warning := gptq.zero_point_warning(self._stored(linear)):
                warnings.append(warning)
                break
        used_files = {entry.path for entry in self.tensors.entries.values()}
        unused = [path.name for path in weight_files(self.tensors.folder) if path not in used_files]
        if unused:
            warnings.append(f"{', '.join(unused)} is not listed in {INDEX}, and is not used.")
        return warnings

    def read(self, name: str) -> QuantizedWeight | NDArray[Any]:
        """Read a projection's weight. A float one is [outputs, inputs], in the file's type."""
        linear = self.linears[name]
        if linear.format != "float":
            weight = _READER_BY_FORMAT[linear.format].read(self._stored(linear))
            return weight if linear.part is None else weight.select(linear.part)
        floats = self.tensors.read(f"{linear.module}.weight")
        if name == HEAD and self._decoder.normalized_head:
            floats = to_float32(floats)
            floats /= np.maximum(np.linalg.norm(floats, axis=1, keepdims=True), 1e-12)
        return floats if linear.part is None else floats[linear.part]

    def decode(self, name: str) -> NDArray[np.float32]:
        """Read a projection's weight as a float32 matrix of [outputs, inputs]."""
        weight = self.read(name)
        return weight.decode() if isinstance(weight, QuantizedWeight) else to_float32(weight)

    def bias(self, name: str) -> NDArray[np.float32] | None:
        """Read a projection's bias. One of zeros, which old GPTQ writers store, counts as none."""
        linear = self.linears[name]
        tensor = f"{HEAD if name == HEAD else linear.module}.bias"
        if tensor not in self.tensors:
            return None
        bias = to_float32(self.tensors.read(tensor))
        if linear.part is not None:
            bias = bias[linear.part]
        return bias if bias.any() else None

    def norm_gain(self, norm: Norm) -> NDArray[np.float32]:
        """Read what a norm multiplies by, in the shape `norm.shape`, with its offset added."""
        stored = to_float32(self.tensors.read(f"{norm.name}.weight"))
        return stored + np.float32(norm.gain_offset)

    def norm_bias(self, norm: Norm) -> NDArray[np.float32] | None:
        """Read what a norm adds at the end, if it adds anything."""
        return to_float32(self.tensors.read(f"{norm.name}.bias")) if norm.has_bias else None

    def embedding(self) -> NDArray[Any]:
        """Read the embedding table in the file's type. `embedding_scale` is not applied."""
        return self.tensors.read(f"{EMBEDDING}.weight")

    def _stored(self, linear: Linear) -> StoredLinear:
        return StoredLinear(
            self.tensors, self.settings, linear.module, linear.stored_outputs, linear.inputs
        )

    def _check_norm(self, norm: Norm) -> None:
        self.tensors.check(f"{norm.name}.weight", FLOATS, *norm.shape)
        if norm.has_bias:
            self.tensors.check(f"{norm.name}.bias", FLOATS, *norm.shape)

    def _has_linear(self, module: str) -> bool:
        return any(f"{module}.{suffix}" in self.tensors for suffix in _MAIN_SUFFIXES)

    def _locate(self, projection: Projection) -> StoredAs:
        """Return the module that holds a projection: its own, if the files have that."""
        own = StoredAs(projection.name, projection.outputs)
        if self._has_linear(projection.name):
            return own
        if projection.name == HEAD and self._decoder.tied_head:
            return StoredAs(EMBEDDING, projection.outputs)
        if projection.stored_as is not None and self._has_linear(projection.stored_as.name):
            return projection.stored_as
        return own

    def _find(self, projection: Projection) -> Linear:
        """Find a projection's tensors, recognise their format, and check them."""
        tensors = self.tensors
        place = self._locate(projection)
        module = place.name
        bias = f"{HEAD if projection.name == HEAD else module}.bias"
        if bias in tensors:
            tensors.check(bias, FLOATS, place.outputs)
        if f"{module}.{_MARLIN_SUFFIX}" in tensors:
            raise tensors.damaged(f"{module}.{_MARLIN_SUFFIX}", "is in the marlin layout")

        stored = StoredLinear(tensors, self.settings, module, place.outputs, projection.inputs)
        reader = next((reader for reader in _READERS if reader.recognizes(stored)), None)
        if reader is None:
            tensors.check(f"{module}.weight", FLOATS, place.outputs, projection.inputs)
            bits: int | None = 32 if tensors.entries[f"{module}.weight"].dtype == "F32" else 16
            names = [f"{module}.weight"]
        else:
            bits = reader.check(stored)
            names = [f"{module}.{suffix}" for suffix in reader.SUFFIXES]
        stored_bytes = sum(tensors.entries[name].nbytes for name in names if name in tensors)
        part = slice(place.first_output, place.first_output + projection.outputs)
        return Linear(
            module=module,
            format="float" if reader is None else reader.FORMAT,
            outputs=projection.outputs,
            inputs=projection.inputs,
            bits=bits,
            groups=None if reader is None else reader.count_groups(stored),
            nbytes=stored_bytes * projection.outputs // place.outputs,
            stored_outputs=place.outputs,
            part=None if place.outputs == projection.outputs else part,
        )

    def _refuse_scaled_activations(self) -> None:
        """Raise if AutoAWQ has divided an ungated MLP's activations, as it does in StarCoder2."""
        for name in self.tensors.entries:
            if layer_of(name) is not None and name.endswith(".act.scales"):
                raise CheckpointError(
                    f"The weights in {self.tensors.folder} have {name}, a scale on the activation "
                    "that exlkit does not apply. Use a GPTQ or EXL2 version of the model."
                )


def _first_of_each_kind(problems: list[str]) -> list[str]:
    """Merge the problems that differ only in their layer or expert.

    A wrong size in the config is wrong in all of them alike.
    """
    by_kind: dict[str, list[str]] = {}
    for problem in problems:
        kind = re.sub(r".*?model\.layers\.\d+|experts\.\d+", "", problem)
        by_kind.setdefault(kind, []).append(problem)
    merged = []
    for first, *others in by_kind.values():
        if others:
            noun = "expert" if ".experts." in first else "layer"
            plural = "s" if len(others) > 1 else ""
            first += f" The same goes for {len(others)} more {noun}{plural}."
        merged.append(first)
    return merged
