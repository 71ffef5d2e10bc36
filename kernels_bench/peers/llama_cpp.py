"""llama-bench, on a GGUF file of random weights in the model's shape."""

import json
import math
import shutil
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint.folder import Checkpoint
from exlkit.families.architecture import EMBEDDING, HEAD
from exlkit.util.errors import ExlkitError
from exlkit.util.extras import import_extra
from kernels_bench.suite import Case

# For each type: where a block keeps its float16 scale, and the spread of a random block at scale 1.
_BLOCKS = {"Q4_0": (0, 4.6), "Q5_0": (0, 9.2), "Q8_0": (0, 74.0), "Q6_K": (208, 1366.0)}


class LlamaBench:
    def __init__(self, program: str, checkpoint: Checkpoint, file: Path, context: int) -> None:
        if not (found := shutil.which(program)):
            raise ExlkitError(f"--llama-bench is {program}, which is not a program that can run.")
        bits = checkpoint.weights.bits_per_weight
        kind = "Q4_0" if bits < 4.75 else "Q5_0" if bits < 5.75 else "Q8_0" if bits < 12 else "F16"
        self.name, self.version = f"llama.cpp {kind}", "unknown"
        self._program, self._file = found, file
        write_gguf(file, checkpoint, kind, context)

    def run(self, case: Case, threads: int) -> float:
        flags = {"-m": self._file, "-p": case.prompt, "-n": case.generate, "-d": case.depth}
        flags |= {"-t": threads, "-r": 1, "-o": "json"}
        command = [self._program, *(str(word) for pair in flags.items() for word in pair)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        try:
            (row,) = json.loads(done.stdout)
            self.version = str(row["build_commit"])
            return float(row["avg_ts"])
        except (ValueError, KeyError, TypeError):
            raise ExlkitError(
                f"{self._program} gave no result for {case.name} (status {done.returncode}): "
                f"{done.stderr.strip()[-300:]}"
            ) from None

    def close(self) -> None:
        self._file.unlink()


def write_gguf(file: Path, checkpoint: Checkpoint, kind: str, context: int) -> None:
    """The tensors have the types that llama-quantize would give them."""
    gguf = import_extra("gguf", "--llama-bench", '".[bench]"')
    shape = checkpoint.architecture
    writer = gguf.GGUFWriter(file, "llama", use_temp_file=True)
    writer.add_block_count(shape.layers)
    writer.add_context_length(context)
    writer.add_embedding_length(shape.hidden_size)
    writer.add_feed_forward_length(shape.intermediate_size)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_rope_dimension_count(shape.head_dim)
    writer.add_layer_norm_rms_eps(shape.norm_epsilon)
    writer.add_vocab_size(shape.vocab_size)
    writer.add_tokenizer_model("none")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.layers)
    matrices = {EMBEDDING: (shape.vocab_size, shape.hidden_size), **shape.all_linears()}
    head_kind = kind if kind in ("Q8_0", "F16") else "Q8_0" if shape.hidden_size % 256 else "Q6_K"
    if shape.tied_head:
        del matrices[HEAD]
    rng = np.random.default_rng(0)
    for module, (outputs, inputs) in matrices.items():
        own_kind = head_kind if module == (EMBEDDING if shape.tied_head else HEAD) else kind
        values = _random_tensor(gguf, rng, own_kind, outputs, inputs)
        raw_type = None if own_kind == "F16" else gguf.GGMLQuantizationType[own_kind]
        writer.add_tensor(f"{names.get_name(module)}.weight", values, raw_dtype=raw_type)
    for module, width in shape.all_norms().items():
        if not module.endswith(("q_norm", "k_norm")):
            writer.add_tensor(f"{names.get_name(module)}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _random_tensor(
    gguf: Any, rng: np.random.Generator, kind: str, outputs: int, inputs: int
) -> NDArray[Any]:
    spread = 0.5 / math.sqrt(inputs)
    if kind == "F16":
        return (spread * rng.standard_normal((outputs, inputs), np.float32)).astype(np.float16)
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = rng.integers(0, 256, (outputs * inputs // weights, size), np.uint8)
    place, unit_spread = _BLOCKS[kind]
    blocks[:, place : place + 2] = np.array([spread / unit_spread], np.float16).view(np.uint8)
    return blocks.reshape(outputs, -1)
