"""Describes a model from its headers and configs, with the file that each value came from."""

import argparse
import dataclasses
import json

from exlkit.cli import flags
from exlkit.cli.terminal import harmless
from exlkit.info import ModelInfo, inspect
from exlkit.settings import Settings

EXAMPLES = """\
  exlkit inspect models/llama-exl2 -gs 20,24
  exlkit inspect OWNER/NAME@4.0bpw -l 16384 --json"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help=f"{flags.MODEL_HELP} (the starter model)")
    parser.add_argument("--json", action="store_true", help="print it as JSON")
    flags.add_config(parser)
    flags.add_keywords(parser, "loading", Settings)


def run(arguments: argparse.Namespace) -> int:
    values = flags.chosen_values(arguments)
    info = inspect(values.get("model"), **flags.pick(values, Settings))
    print(json.dumps(dataclasses.asdict(info)) if arguments.json else harmless(_describe(info)))
    return 0


def _describe(info: ModelInfo) -> str:
    sampling = ", ".join(f"{name} {value:g}" for name, value in info.sampling_defaults.items())
    rows = {
        "path": ("Folder", info.path),
        "architecture": (
            "Architecture",
            f"{info.architecture}, {info.layers} layers, {info.vocab_size} tokens",
        ),
        "format": ("Format", f"{info.format}, {info.bits_per_weight:.2f} bits a weight"),
        "rope": ("RoPE", str(info.rope)),
        "context": ("Context", f"{info.context} of {info.rope.scaled_length} tokens"),
        "bos_token_id": ("BOS", "none" if info.bos_token_id is None else info.bos_token_id),
        "eos_token_ids": ("EOS", info.eos_token_ids),
        "chat_eos_token_ids": ("EOS in chat", info.chat_eos_token_ids),
        "chat_template": ("Chat template", "none" if info.chat_template is None else "present"),
        "sampling_defaults": ("Sampling", sampling),
    }
    lines = [
        f"{label:<14} {value}" + (f"  ({info.sources[key]})" if key in info.sources else "")
        for key, (label, value) in rows.items()
    ]
    lines += map(str, info.gpu_plan or ())
    return "\n".join(lines + [f"Warning: {warning}" for warning in info.warnings])
