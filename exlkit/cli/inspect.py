"""Describes a model from its headers and configs, and lists what would stop it loading."""

import argparse
import dataclasses
import json
from collections.abc import Sequence

from exlkit.backends.exllama.plan import size
from exlkit.cli import flags
from exlkit.cli.terminal import harmless
from exlkit.loading.backend_choice import backends_here
from exlkit.loading.info import ModelInfo
from exlkit.loading.inspection import inspect
from exlkit.loading.settings import Settings
from exlkit.util.errors import ExlkitError, problems_of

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
    try:
        info = inspect(values.get("model"), **flags.pick(values, Settings))
    except ExlkitError as error:
        if arguments.json:
            print(json.dumps({"problems": problems_of(error)}))
        raise
    backends = backends_here(info)
    if arguments.json:
        print(json.dumps(dataclasses.asdict(info) | {"backends": backends, "problems": []}))
    else:
        print(harmless(_describe(info, backends)))
    return 0


def _describe(info: ModelInfo, backends: dict[str, str]) -> str:
    def tokens(ids: Sequence[int | None]) -> str:
        named = (f"{one} {info.token_names.get(one, '')}".strip() for one in ids if one is not None)
        return ", ".join(named) or "none"

    sampling = ", ".join(f"{name} {value:g}" for name, value in info.sampling_defaults.items())
    shape = f"{info.architecture}, {info.layers} layers, {info.vocab_size} tokens"
    memory = f"weights {size(info.weight_bytes)} + cache {size(info.cache_bytes)} at 16 bits"
    rows = {
        "path": ("Folder", info.path),
        "architecture": ("Architecture", shape + ", takes images" * info.takes_images),
        "format": ("Format", f"{info.format}, {info.bits_per_weight:.2f} bits a weight"),
        "rope": ("RoPE", str(info.rope)),
        "context": ("Context", f"{info.context} of {info.rope.scaled_length} tokens"),
        "bos_token_id": ("BOS", tokens([info.bos_token_id])),
        "eos_token_ids": ("EOS", tokens(info.eos_token_ids)),
        "chat_eos_token_ids": ("EOS in chat", tokens(info.chat_eos_token_ids)),
        "chat_template": ("Chat template", "none" if info.chat_template is None else "present"),
        "sampling_defaults": ("Sampling", sampling),
        "memory": ("Memory", memory),
        **{name: (f"On {name}", verdict) for name, verdict in backends.items()},
    }
    lines = [
        f"{label:<14} {value}" + (f"  ({info.sources[key]})" if key in info.sources else "")
        for key, (label, value) in rows.items()
    ]
    lines += map(str, info.gpu_plan or ())
    return "\n".join(lines + [f"Warning: {warning}" for warning in info.warnings])
