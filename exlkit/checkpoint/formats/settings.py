"""What a quantised checkpoint's config files say about it, beyond its tensors' shapes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from exlkit.util.errors import CheckpointError, short_repr
from exlkit.util.files import JsonObject

COMPRESSED_TENSORS_WIDTHS = (4, 8)

_READABLE = (
    "exlkit reads EXL2, GPTQ (v1 and v2), AWQ (GEMM), compressed-tensors (pack-quantized integer "
    "weights of 4 or 8 bits, by group or by channel) and float weights."
)
# GPTQModel's settings that change what is computed at inference, and what each would need.
_UNSUPPORTED_GPTQ_KEYS = {
    "rotation": "Its weights need a Hadamard transform of the activations",
    "adapter": "Its weights need the error-correcting adapter that it names",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class QuantSettings:
    """The settings that a reader needs. A checkpoint that states none has these defaults."""

    source: str | None = None  # the name of the file that they are in
    layout: str | None = None  # gptq, gptq_v2 or gemm, where a file names one
    bits: int | None = None
    group_sizes: tuple[int, ...] = ()  # compressed-tensors can state several
    act_order: bool = False
    needs_zero_points: bool = False  # every scheme of a compressed-tensors file is asymmetric
    gptqmodel: tuple[int, ...] | None = None  # its version, if it wrote the file

    def written_by_gptqmodel_before(self, *version: int) -> bool:
        return self.gptqmodel is not None and self.gptqmodel < version


def quantization_config(config: JsonObject) -> JsonObject:
    """Return the model's `quantization_config`, or else its text model's, as transformers does."""
    outer = config.get_object("quantization_config")
    if outer.values:
        return outer
    return config.get_object("text_config").get_object("quantization_config")


def read_quant_settings(folder: Path, config: JsonObject) -> QuantSettings:
    """Read the settings from wherever their writer put them, and refuse other formats by name."""
    candidates = [
        quantization_config(config),
        config.get_object("compression_config"),  # where the first llm-compressor put it
        JsonObject.read_if_present(folder / "quantize_config.json"),
        JsonObject.read_if_present(folder / "quant_config.json"),
    ]
    files = [file for file in candidates if file.values]
    if not files or files[0].get("quant_method") == "exl2":
        return QuantSettings()
    if files[0].get("quant_method") == "compressed-tensors":
        return _compressed_tensors_settings(files[0])
    return _gptq_or_awq_settings(folder, files)


def _gptq_or_awq_settings(folder: Path, files: Sequence[JsonObject]) -> QuantSettings:
    """Merge the files, of which an earlier one wins, unless they name different layouts."""
    file_by_layout = {}
    for file in files:
        _refuse_other_formats(file)
        if layout := _layout(file):
            file_by_layout[layout] = file.file_name
    if len(file_by_layout) > 1:
        claims = " but ".join(f"{name} says {layout}" for layout, name in file_by_layout.items())
        raise CheckpointError(
            f"In {folder}, {claims}. The weights decode differently under each: "
            "correct checkpoint_format in the file that is wrong."
        )

    bits = None
    if found := _find_key(files, "bits", "w_bit"):
        file, key = found
        bits = file.get_int(key)
    group_size = -1  # which stands for one group
    if found := _find_key(files, "group_size", "q_group_size"):
        file, key = found
        group_size = file.get_int(key, least=-1)
    act_order = False
    if found := _find_key(files, "desc_act"):
        file, key = found
        act_order = file.get_bool(key, False)
    return QuantSettings(
        source=files[0].file_name,
        layout=next(iter(file_by_layout), None),
        bits=bits,
        group_sizes=(group_size,) if group_size > 0 else (),
        act_order=act_order,
        gptqmodel=_gptqmodel_version(files),
    )


def _find_key(files: Sequence[JsonObject], *spellings: str) -> tuple[JsonObject, str] | None:
    """Return the first file that has a setting under any of its spellings, and that spelling."""
    for file in files:
        for key in spellings:
            if file.has(key):
                return file, key
    return None


def _refuse_other_formats(file: JsonObject) -> None:
    for key in ("quant_method", "method"):
        if file.get_str(key, "gptq").lower() not in ("gptq", "awq"):
            raise _refused(file, key)
    if file.get("is_marlin_format"):
        raise _refused(file, "is_marlin_format")
    if file.get("pack_dtype", "int32") not in ("int32", "torch.int32"):
        raise _refused(file, "pack_dtype")
    if file.get("backend") == "llm-awq":
        raise _refused(file, "backend")
    for key, need in _UNSUPPORTED_GPTQ_KEYS.items():
        if file.get(key):
            raise CheckpointError(
                f"{file.source} has {key} {short_repr(file.get(key))}. {need}, which exlkit does "
                f"not apply. Use a version of the model that was quantised without {key}."
            )


def _layout(file: JsonObject) -> str | None:
    """Return the layout that a file names, under any of the keys that writers use for it."""
    keys = ["checkpoint_format", "format"]
    if file.get_str("quant_method", "gptq").lower() == "awq" or file.has("w_bit"):
        keys.append("version")
    stated_keys = [key for key in keys if file.has(key)]
    for key in stated_keys:
        if file.get_str(key).lower() not in ("gptq", "gptq_v2", "gemm"):
            raise _refused(file, key)
    return file.get_str(stated_keys[0]).lower() if stated_keys else None


def _gptqmodel_version(files: Sequence[JsonObject]) -> tuple[int, ...] | None:
    for file in files:
        quantizer = str(file.get_object("meta").get("quantizer"))
        if match := re.search(r"gptqmodel:(\d{1,9})\.(\d{1,9})\.(\d{1,9})", quantizer):
            return tuple(map(int, match.groups()))
    return None


def _compressed_tensors_settings(file: JsonObject) -> QuantSettings:
    for key in ("kv_cache_scheme", "transform_config"):
        if file.get(key):
            raise _refused(file, key)
    if file.get_object("sparsity_config").get("format", "dense") != "dense":
        raise _refused(file, "sparsity_config")
    if file.get("format") not in ("pack-quantized", "mixed-precision"):
        raise _refused(file, "format")
    groups = file.get_object("config_groups")
    if not groups.values:
        raise file.invalid("config_groups", "a table of quantisation schemes")
    schemes = [_weight_scheme(groups.get_object(name)) for name in groups.values]
    grouped_schemes = [scheme for scheme in schemes if scheme.get("strategy") == "group"]
    return QuantSettings(
        source=file.file_name,
        group_sizes=tuple(scheme.get_int("group_size") for scheme in grouped_schemes),
        needs_zero_points=not any(scheme.get_bool("symmetric", True) for scheme in schemes),
    )


def _weight_scheme(group: JsonObject) -> JsonObject:
    """Return the `weights` of one of the `config_groups`, if exlkit reads such weights."""
    for key in ("input_activations", "output_activations"):
        if group.has(key):
            raise _refused(group, key)
    if group.get("format", "pack-quantized") != "pack-quantized":
        raise _refused(group, "format")
    scheme = group.get_object("weights")
    if scheme.get("type", "int") != "int":
        raise _refused(scheme, "type")
    if scheme.get("num_bits") not in COMPRESSED_TENSORS_WIDTHS:
        raise _refused(scheme, "num_bits")
    if scheme.get("strategy") not in ("group", "channel"):
        raise _refused(scheme, "strategy")
    return scheme


def _refused(file: JsonObject, key: str) -> CheckpointError:
    return CheckpointError(f"{file.source} has {key} {short_repr(file.get(key))}. {_READABLE}")
