"""The keywords of `load`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exlkit.errors import ExlkitError
from exlkit.keywords import SWITCH, Kind, check_keywords, keyword, number, one_of, require, whole


def _accept_template(value: Any) -> str | Path:
    require(isinstance(value, str | os.PathLike) and bool(os.fspath(value)))
    return value if isinstance(value, str) else Path(value)


_TOKENS = whole(2, 1 << 24)
_FACTOR = number("a number from 0.01 to 10000", lambda value: 0.01 <= value <= 10000)
_TEMPLATE = Kind("Jinja text, or the path of a file of it", _accept_template, str, "FILE")


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """One left as None keeps the checkpoint's value, or takes the default."""

    backend: str = keyword(one_of("auto", "cpu"), "what runs the model (auto)", default="auto")
    context: int | None = keyword(
        _TOKENS, "most tokens in a prompt and its reply (the model's, up to 8192)", short="-l"
    )
    cache_tokens: int | None = keyword(_TOKENS, "size of the cache that requests share (context)")
    rope_scale: float | None = keyword(_FACTOR, "replace RoPE scaling with linear", short="-rs")
    rope_yarn: float | None = keyword(_FACTOR, "replace RoPE scaling with YaRN", short="-ry")
    rope_alpha: float | None = keyword(_FACTOR, "NTK alpha, on top of any scaling", short="-ra")
    chat_template: str | Path | None = keyword(_TEMPLATE, "use this template, not the model's")
    threads: int | None = keyword(whole(1, 1024), "CPU threads (one a core)", short="-t")
    quantize_head: bool = keyword(
        SWITCH, "on the CPU, round a quantised model's float head to 8 bits (on)", default=True
    )
    reuse_prefix: bool = keyword(SWITCH, "reuse the cache between requests (on)", default=True)
    progress: bool | None = keyword(SWITCH, "show progress bars (on a terminal)")

    def __post_init__(self) -> None:
        check_keywords(self)
        if self.rope_scale is not None and self.rope_yarn is not None:
            raise ExlkitError(
                "rope_scale and rope_yarn each replace the model's scaling. Give only one of them."
            )
        if self.context and self.cache_tokens and self.cache_tokens < self.context:
            raise ExlkitError(
                f"cache_tokens is {self.cache_tokens}, too few for one sequence with a context of "
                f"{self.context}. Raise cache_tokens or lower context."
            )
