"""Describes a model from its headers and configs, and lists what would stop it loading."""

import argparse
import dataclasses
import json
from collections.abc import Sequence

from exlkit.backends.exllama.placement import size
from exlkit.cli import flags
from exlkit.cli.terminal import harmless
from exlkit.cli.verify import verify
from exlkit.loading.backend_choice import backends_here
from exlkit.loading.info import ModelInfo
from exlkit.loading.inspection import inspect
from exlkit.loading.settings import Settings
from exlkit.util.errors import ExlkitError, problems_of

EXAMPLES = """\
  exlkit inspect models/llama-exl2 -gs 20,24
  exlkit inspect OWNER/NAME@4.0bpw -l 16384 --json
  exlkit inspect OWNER/NAME@4.0bpw --bits 3.5 -gs 23"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help=f"{flags.MODEL_HELP} (the starter model)")
    parser.add_argument("--json", action="store_true", help="print it as JSON")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument(
        "--bits", type=float, help="estimate the model at this width: from 2 to 8, or 16"
    )
    modes.add_argument(
        "--verify", action="store_true", help="run it on the GPUs and on the CPU, and compare them"
    )
    flags.add_config(parser)
    flags.add_keywords(parser, "loading", Settings)


def run(arguments: argparse.Namespace) -> int:
    values = flags.chosen_values(arguments)
    try:
        keywords = flags.pick(values, Settings)
        info = inspect(values.get("model"), bits=arguments.bits, **keywords)
        verification = verify(values.get("model"), keywords) if arguments.verify else None
    except ExlkitError as error:
        if arguments.json:
            print(json.dumps({"problems": problems_of(error)}))
        raise
    cache_bits = int(values.get("cache_bits", 16))
    backends = backends_here(info, cache_bits)
    if arguments.json:
        report = dataclasses.asdict(info) | {"backends": backends, "problems": []}
        if verification is not None:
            report["verification"] = dataclasses.asdict(verification)
        print(json.dumps(report))
    else:
        print(harmless(_describe(info, backends, cache_bits)))
        if verification is not None:
            print(verification)
    return 0 if verification is None or verification.agrees else 1


def _describe(info: ModelInfo, backends: dict[str, str], cache_bits: int) -> str:
    """Return the report: a line for each fact, with the files that it came from."""
    architecture = f"{info.architecture}, {info.layers} layers, {info.vocab_size} tokens"
    if info.takes_images:
        architecture += ", takes images"
    bos_ids = [] if info.bos_token_id is None else [info.bos_token_id]
    sampling = ", ".join(f"{name} {value:g}" for name, value in info.sampling_defaults.items())
    cache = f"cache {size(info.cache_bytes)} at {cache_bits} bits"
    memory = f"weights {size(info.weight_bytes)} + {cache}"
    weight_format = f"{info.format}, {info.bits_per_weight:.2f} bits a weight"
    if info.is_estimate:
        weight_format += ", as an estimate"
    # Each row is the field that `sources` may know, its label and its value.
    rows = [
        ("path", "Folder", info.path),
        ("architecture", "Architecture", architecture),
        ("format", "Format", weight_format),
        ("rope", "RoPE", str(info.rope)),
        ("context", "Context", f"{info.context} of {info.rope.scaled_length} tokens"),
        ("bos_token_id", "BOS", _list_tokens(bos_ids, info)),
        ("eos_token_ids", "EOS", _list_tokens(info.eos_token_ids, info)),
        ("chat_eos_token_ids", "EOS in chat", _list_tokens(info.chat_eos_token_ids, info)),
        ("chat_template", "Chat template", "none" if info.chat_template is None else "present"),
        ("sampling_defaults", "Sampling", sampling),
    ]
    if info.adapters:
        rows.append(("adapters", "Adapters", ", ".join(info.adapters)))
    rows.append(("memory", "Memory", memory))
    rows += [(name, f"On {name}", verdict) for name, verdict in backends.items()]

    lines = []
    for field, label, value in rows:
        source = f"  ({info.sources[field]})" if field in info.sources else ""
        lines.append(f"{label:<14} {value}{source}")
    if info.cpu_layers:
        lines.append(f"CPU: layers 0 to {info.cpu_layers - 1}")
    lines += map(str, info.gpu_plan or ())
    lines += [f"Not checked: {check}." for check in info.skipped_checks]
    lines += [f"Warning: {warning}" for warning in info.warnings]
    return "\n".join(lines)


def _list_tokens(token_ids: Sequence[int], info: ModelInfo) -> str:
    """Return each id with its spelling, as in "2 <|im_end|>"."""
    entries = [f"{token} {info.token_names.get(token, '')}".strip() for token in token_ids]
    return ", ".join(entries) or "none"
