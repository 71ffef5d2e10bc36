"""The keywords of `load`."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from exlkit.util.errors import ExlkitError
from exlkit.util.keywords import (
    SWITCH,
    ValueType,
    check_keywords,
    integer,
    keyword,
    number,
    one_of,
    require,
)
from exlkit.util.progress import ShowProgress, stderr_is_terminal

DEFAULT_ADAPTER = "default"  # the name of an adapter that is given none

Location = str | os.PathLike[str]  # a folder or a hub name

_NAMED_ADAPTER = re.compile(r"(?P<name>[^=/\\]+)=(?P<location>.+)")


def _accept_text_or_path(value: Any) -> str | Path:
    require(isinstance(value, str | os.PathLike) and bool(os.fspath(value)))
    return value if isinstance(value, str) else Path(value)


def _accept_table(value: Any) -> dict[str, Any]:
    require(isinstance(value, Mapping) and all(isinstance(key, str) for key in value))
    return dict(value)


def _accept_split(value: Any) -> str | tuple[float, ...]:
    if isinstance(value, str):
        if value == "auto":
            return value
        value = [float(part) for part in value.split(",")]
    if not isinstance(value, list | tuple):
        value = [value]
    budgets = tuple(map(_GIB.accept, value))
    require(any(budgets))
    return budgets


def _accept_cpu_layers(value: Any) -> Any:
    if isinstance(value, str):
        return value if value == "auto" else _LAYER_COUNT.accept(int(value))
    return _LAYER_COUNT.accept(value)


def _accept_lora(value: Any) -> str | Path | dict[str, str | Path]:
    """Accept one adapter, a table of them by name, or the list that a repeated flag makes."""
    if isinstance(value, list):
        return _adapters_from_flags(value)
    if not isinstance(value, Mapping):
        return _accept_text_or_path(value)
    require(all(isinstance(name, str) and name for name in value))
    return {name: _accept_text_or_path(location) for name, location in value.items()}


def _adapters_from_flags(flags: list[Any]) -> str | Path | dict[str, str | Path]:
    """Read one PATH, or any number of NAME=PATH. An existing folder is a PATH, even with a =."""
    named: dict[str, str | Path] = {}
    for flag in map(_accept_text_or_path, flags):
        match = _NAMED_ADAPTER.fullmatch(str(flag))
        if match is None or os.path.lexists(flag):
            require(len(flags) == 1)
            return flag
        require(match["name"] not in named)
        named[match["name"]] = match["location"]
    return named


def _accept_progress(value: Any) -> Any:
    require(isinstance(value, bool) or callable(value))
    return value


_PROGRESS = ValueType("true, false or a function", _accept_progress, None)
_GIB = number("GiB", lambda value: 0 <= value < 1e6)
_SPLIT = ValueType(
    "auto, or the GiB to use on each GPU, such as 20,24", _accept_split, str, "GIB,..."
)
_LAYER_COUNT = integer(0, 1024)
_CPU_LAYERS = ValueType(
    "a number of layers, or auto for the fewest that fit", _accept_cpu_layers, str, "N|auto"
)
_TOKENS = integer(2, 1 << 24)
_FACTOR = number("a number from 0.01 to 10000", lambda value: 0.01 <= value <= 10000)
_TABLE = ValueType("a table, or a JSON object", _accept_table, json.loads, "JSON")
_MODEL = ValueType("a folder or a hub name", _accept_text_or_path, str, "MODEL")
_LORA = ValueType(
    "one adapter's folder or hub name, or several, each with a name of its own (NAME=PATH)",
    _accept_lora,
    str,
    "[NAME=]PATH",
    repeats=True,
)
_TEMPLATE = ValueType("Jinja text, or the path of a file of it", _accept_text_or_path, str, "FILE")


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """The checked keywords of `load`. One that is None takes the checkpoint's value."""

    backend: str = keyword(
        one_of("auto", "cpu", "exllamav2"), "what runs the model (auto)", default="auto"
    )
    context: int | None = keyword(
        _TOKENS, "most tokens in a prompt and its reply (the model's, up to 8192)", short="-l"
    )
    cache_tokens: int | None = keyword(_TOKENS, "size of the cache that requests share (context)")
    cache_bits: int = keyword(
        one_of(16, 8, 6, 4), "bits in the cache; 6 and 4 need a GPU (16)", default=16
    )
    gpu_split: str | Sequence[float] = keyword(
        _SPLIT, "GiB to use on each GPU, cache included (auto)", default="auto", short="-gs"
    )
    tensor_parallel: bool = keyword(
        SWITCH, "divide each layer among the GPUs, where that is right", default=False, short="-tp"
    )
    cpu_layers: int | str = keyword(
        _CPU_LAYERS, "run this many of the first layers on the CPU, the rest on GPUs (0)", default=0
    )
    rope_scale: float | None = keyword(_FACTOR, "replace RoPE scaling with linear", short="-rs")
    rope_yarn: float | None = keyword(_FACTOR, "replace RoPE scaling with YaRN", short="-ry")
    rope_alpha: float | None = keyword(_FACTOR, "NTK alpha, on top of any scaling", short="-ra")
    chat_template: str | Path | None = keyword(_TEMPLATE, "use this template, not the model's")
    ngram_draft: bool = keyword(SWITCH, "draft tokens from repeats in the context", default=False)
    draft_model: str | Path | None = keyword(_MODEL, "draft tokens with this smaller model")
    lora: Location | Mapping[str, Location] | None = keyword(
        _LORA, "a LoRA adapter for every request, or named ones that a request can choose"
    )
    image_options: Mapping[str, Any] | None = keyword(
        _TABLE, "settings for the image processor, such as max_pixels"
    )
    threads: int | None = keyword(integer(1, 1024), "CPU threads (one a core)", short="-t")
    quantize_head: bool = keyword(
        SWITCH, "on the CPU, round a quantised model's float head to 8 bits (on)", default=True
    )
    reuse_prefix: bool = keyword(SWITCH, "reuse the cache between requests (on)", default=True)
    progress: ShowProgress | None = keyword(_PROGRESS, "show progress bars (on a terminal)")

    @property
    def show_progress(self) -> ShowProgress:
        """`progress`, which by default is on where a terminal would show it."""
        return stderr_is_terminal() if self.progress is None else self.progress

    @property
    def adapter_locations(self) -> Mapping[str, Location]:
        """The folder or hub name of each adapter, by its name."""
        if self.lora is None:
            return {}
        return self.lora if isinstance(self.lora, Mapping) else {DEFAULT_ADAPTER: self.lora}

    @property
    def default_adapter(self) -> str | None:
        """The adapter of a request that names none. Among named adapters there is no default."""
        return None if self.lora is None or isinstance(self.lora, Mapping) else DEFAULT_ADAPTER

    @property
    def names_its_adapters(self) -> bool:
        """Whether there are adapters, which a request gets only by naming one."""
        return isinstance(self.lora, Mapping) and bool(self.lora)

    @property
    def gpu_budgets(self) -> Sequence[float] | None:
        """The GiB that may be used on each GPU, or None if whatever is free may be."""
        return None if isinstance(self.gpu_split, str) else self.gpu_split

    @property
    def gpu_only(self) -> str | None:
        """The first keyword that was given and that means nothing on a CPU."""
        values = {
            "gpu_split": self.gpu_budgets,
            "tensor_parallel": self.tensor_parallel,
            "cpu_layers": self.cpu_layers,
            f"cache_bits {self.cache_bits}": self.cache_bits < 8,
        }
        return next((name for name, value in values.items() if value), None)

    def __post_init__(self) -> None:
        check_keywords(self)
        if self.backend == "cpu" and self.gpu_only:
            raise ExlkitError(f"{self.gpu_only} is for GPUs, and the backend is cpu. Leave it out.")
        if self.ngram_draft and self.draft_model is not None:
            raise ExlkitError("ngram_draft and draft_model each make the drafts. Give only one.")
        if self.rope_scale is not None and self.rope_yarn is not None:
            raise ExlkitError(
                "rope_scale and rope_yarn each replace the model's scaling. Give only one of them."
            )
        if self.context and self.cache_tokens and self.cache_tokens < self.context:
            raise ExlkitError(
                f"cache_tokens is {self.cache_tokens}, too few for one sequence with a context of "
                f"{self.context}. Raise cache_tokens or lower context."
            )


class LoadKeywords(TypedDict, total=False):
    """The keywords of `load` and `inspect`, for type checkers. They are those of `Settings`."""

    backend: str
    context: int | None
    cache_tokens: int | None
    cache_bits: int
    gpu_split: str | Sequence[float]
    tensor_parallel: bool
    cpu_layers: int | str
    rope_scale: float | None
    rope_yarn: float | None
    rope_alpha: float | None
    chat_template: str | Path | None
    ngram_draft: bool
    draft_model: str | Path | None
    lora: Location | Mapping[str, Location] | None
    image_options: Mapping[str, Any] | None
    threads: int | None
    quantize_head: bool
    reuse_prefix: bool
    progress: ShowProgress | None
