"""What a GPTQ or AWQ checkpoint says about itself, beyond its tensors' shapes."""

import re
from dataclasses import dataclass
from pathlib import Path

from exlkit.util.errors import ExlkitError, short_repr
from exlkit.util.files import JsonObject

_READABLE = "exlkit reads EXL2, GPTQ (v1 and v2), AWQ (GEMM) and float weights."


@dataclass(frozen=True, slots=True, kw_only=True)
class QuantSettings:
    source: str | None = None
    layout: str | None = None  # gptq, gptq_v2 or gemm, where a file names one
    bits: int | None = None
    group_size: int | None = None
    act_order: bool = False
    gptqmodel: tuple[int, ...] | None = None  # its version, if it wrote the file


def read_quant_settings(folder: Path, config: JsonObject) -> QuantSettings:
    """Merges the three places, the earlier first, and refuses other formats by name."""
    files = [
        config.get_object("quantization_config"),
        JsonObject.read_if_present(folder / "quantize_config.json"),
        JsonObject.read_if_present(folder / "quant_config.json"),
    ]
    files = [file for file in files if file.values]
    if not files or files[0].get("quant_method") == "exl2":
        return QuantSettings()
    layouts = {layout: file.file_name for file in files if (layout := _layout(file))}
    if len(layouts) > 1:
        claims = " but ".join(f"{name} says {layout}" for layout, name in layouts.items())
        raise ExlkitError(
            f"In {folder}, {claims}. The weights decode differently under each: "
            "correct checkpoint_format in the file that is wrong."
        )

    def first(*keys: str) -> tuple[JsonObject, str] | None:
        return next(((file, key) for file in files for key in keys if file.has(key)), None)

    bits, size = first("bits", "w_bit"), first("group_size", "q_group_size")
    order = first("desc_act")
    return QuantSettings(
        source=files[0].file_name,
        layout=next(iter(layouts), None),
        bits=bits[0].get_int(bits[1]) if bits else None,
        group_size=size[0].get_int(size[1], least=-1) if size else None,
        act_order=order[0].get_bool(order[1], False) if order else False,
        gptqmodel=next(filter(None, map(_gptqmodel_version, files)), None),
    )


def _layout(file: JsonObject) -> str | None:
    method = file.get_str("quant_method", "gptq").lower()
    if method not in ("gptq", "awq"):
        raise _refused(file, "quant_method")
    if file.get("is_marlin_format"):
        raise _refused(file, "is_marlin_format")
    if file.get("pack_dtype", "int32") not in ("int32", "torch.int32"):
        raise _refused(file, "pack_dtype")
    if file.get("backend") == "llm-awq":
        raise _refused(file, "backend")
    keys = ["checkpoint_format", "format"]
    if method == "awq" or file.has("w_bit"):
        keys.append("version")
    named = [key for key in keys if file.has(key)]
    for key in named:
        if file.get_str(key).lower() not in ("gptq", "gptq_v2", "gemm"):
            raise _refused(file, key)
    return file.get_str(named[0]).lower() if named else None


def _refused(file: JsonObject, key: str) -> ExlkitError:
    return ExlkitError(f"{file.source} has {key} {short_repr(file.get(key))}. {_READABLE}")


def _gptqmodel_version(file: JsonObject) -> tuple[int, ...] | None:
    found = re.search(
        r"gptqmodel:(\d+)\.(\d+)\.(\d+)", str(file.get_object("meta").get("quantizer"))
    )
    return tuple(map(int, found.groups())) if found else None
