"""Writes a float model as EXL2 or GPTQ.

It rounds without calibration. That is quick, and good at 6 and 8 bits. At 4 bits or fewer, a
checkpoint from exllamav2's converter or GPTQModel is clearly better.
"""

import argparse
import logging
from pathlib import Path

from exlkit.checkpoint.folder import Checkpoint
from exlkit.checkpoint.hub import find_folder
from exlkit.cli import flags
from exlkit.quantize.convert import quantize
from exlkit.quantize.recipe import make_recipe
from exlkit.quantize.staging import refuse_existing
from exlkit.util.progress import stderr_is_terminal

EXAMPLES = """\
  exlkit quantize HuggingFaceTB/SmolLM2-135M-Instruct -o smol-exl2 --bits 6
  exlkit quantize models/llama -o models/llama-gptq --format gptq --bits 8"""

_DEFAULT_BITS = {"exl2": 6, "gptq": 4}

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help=flags.MODEL_HELP)
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    add("--format", choices=list(_DEFAULT_BITS), default="exl2", help="(exl2)")
    add("--bits", type=int, metavar="N", help="exl2: 2 to 6, or 8 (6); gptq: 2, 3, 4 or 8 (4)")
    add(
        "--group-size",
        "--group_size",
        type=int,
        metavar="N",
        help="32, 64 or 128 (the largest that divides the model's widths)",
    )
    add("--head-bits", "--head_bits", type=int, metavar="N", help="exl2 only (6, or 8 at 8 bits)")


def run(arguments: argparse.Namespace) -> int:
    progress = stderr_is_terminal() and not arguments.quiet
    refuse_existing(arguments.output)  # before a long download
    source = Checkpoint(find_folder(arguments.model, progress))
    bits = _DEFAULT_BITS[arguments.format] if arguments.bits is None else arguments.bits
    recipe = make_recipe(
        source.decoder, arguments.format, bits, arguments.group_size, arguments.head_bits
    )
    quantize(source, arguments.output, recipe, progress)
    _log.info(
        "Wrote %s: %s, %d bits in groups of %d, rounded without calibration",
        arguments.output,
        recipe.format,
        recipe.bits,
        recipe.group_size,
    )
    return 0
