"""Stream text from GPTQ and EXL2 language models.

The names in `__all__` are the public API. Every other module is internal, and may change.
"""

import logging

from exlkit.chat.template import ChatTemplate
from exlkit.families.rope import Rope
from exlkit.generation.options import Options
from exlkit.generation.results import Chunk, Metrics, Result, TokenLogprob
from exlkit.generation.stream import Stream
from exlkit.loading.info import ModelInfo, inspect
from exlkit.model import Model, load
from exlkit.text.streamer import TokenStreamer
from exlkit.util.errors import ExlkitError

__all__ = [
    "ChatTemplate",
    "Chunk",
    "ExlkitError",
    "Metrics",
    "Model",
    "ModelInfo",
    "Options",
    "Result",
    "Rope",
    "Stream",
    "TokenLogprob",
    "TokenStreamer",
    "inspect",
    "load",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
