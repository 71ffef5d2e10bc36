"""Stream text from GPTQ and EXL2 language models.

The names in `__all__` are the public API. Every other module is internal, and may change.
"""

import logging

from exlkit.backends.exllama.placement import GpuShare
from exlkit.chat.calls import ToolCall
from exlkit.chat.template import ChatTemplate
from exlkit.families.rope import Rope
from exlkit.generation.options import LogitsProcessor, OptionKeywords, Options, Prompt
from exlkit.generation.results import Chunk, FinishReason, Metrics, Result, TokenLogprob
from exlkit.generation.status import Status
from exlkit.generation.stream import Stream
from exlkit.loading.info import ModelInfo
from exlkit.loading.inspection import inspect
from exlkit.loading.settings import LoadKeywords
from exlkit.loading.tokenizer import load_tokenizer
from exlkit.model import Model, load
from exlkit.text.streamer import TokenStreamer
from exlkit.text.tokenizer import Tokenizer
from exlkit.util.errors import (
    BackendError,
    CheckpointError,
    ExlkitError,
    PromptTooLongError,
    RequestError,
)
from exlkit.util.progress import Progress

__all__ = [
    "BackendError",
    "ChatTemplate",
    "CheckpointError",
    "Chunk",
    "ExlkitError",
    "FinishReason",
    "GpuShare",
    "LoadKeywords",
    "LogitsProcessor",
    "Metrics",
    "Model",
    "ModelInfo",
    "OptionKeywords",
    "Options",
    "Progress",
    "Prompt",
    "PromptTooLongError",
    "RequestError",
    "Result",
    "Rope",
    "Status",
    "Stream",
    "TokenLogprob",
    "TokenStreamer",
    "Tokenizer",
    "ToolCall",
    "inspect",
    "load",
    "load_tokenizer",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
