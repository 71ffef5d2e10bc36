"""What to measure, and on which model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from exlkit.util.errors import ExlkitError
from exlkit.util.keywords import (
    SWITCH,
    TEXT,
    ValueType,
    check_keywords,
    integer,
    keyword,
    one_of,
    require,
)
from kernels_bench.shapes import SHAPES

DEFAULT_SUITE = Path(__file__).with_name("default.toml")


def _counts(least: int, most: int = 1 << 24) -> ValueType:
    def accept(value: Any) -> tuple[int, ...]:
        items = value if isinstance(value, list | tuple) else [value]
        require(bool(items))
        return tuple(dict.fromkeys(map(integer(least, most).accept, items)))

    def parse(text: str) -> list[int]:
        return [int(part) for part in text.split(",")]

    return ValueType(f"whole numbers from {least} to {most}, such as 2,4", accept, parse, "N,...")


_PATH = replace(TEXT, metavar="PATH")


@dataclass(frozen=True, slots=True)
class Case:
    """One row. Exactly one of `prompt` and `generate` is above 0."""

    prompt: int
    generate: int
    depth: int = 0
    streams: int = 1

    @property
    def name(self) -> str:
        kind = f"pp{self.prompt}" if self.prompt else f"tg{self.generate}"
        streams = f" x{self.streams}" if self.streams > 1 else ""
        return kind + streams + (f" @ d{self.depth}" if self.depth else "")

    @property
    def context(self) -> int:
        return self.depth + self.prompt + self.generate + 2


@dataclass(frozen=True, slots=True, kw_only=True)
class Suite:
    model: str | None = keyword(_PATH, "a folder or a hub name (the starter model)", short="-m")
    shape: str | None = keyword(one_of(*SHAPES), "random weights in this shape, not a model")
    format: str | None = keyword(one_of("gptq", "exl2", "awq", "fp16"), "of the shape (gptq)")
    bits: int | None = keyword(one_of(2, 3, 4, 5, 6, 8), "of the shape (4)")
    group_size: int | None = keyword(
        one_of(32, 64, 128), "of the shape; without it, exl2 mixes widths at 3 and 4 bits"
    )
    n_prompt: Sequence[int] = keyword(_counts(0), "prompt lengths; 0 is none (512)", short="-p")
    n_gen: Sequence[int] = keyword(_counts(0), "tokens to decode; 0 is none (128)", short="-n")
    n_depth: Sequence[int] = keyword(_counts(0), "tokens already in the cache (0)", short="-d")
    streams: Sequence[int] = keyword(_counts(1, 256), "streams decoding at once (1)")
    threads: Sequence[int] | None = keyword(_counts(1, 1024), "CPU threads", short="-t")
    repetitions: int = keyword(integer(1), "timed runs of each row (5)", short="-r")
    kernels: bool = keyword(SWITCH, "time the CPU kernels alone, not a model", default=False)
    drafts: bool = keyword(SWITCH, "time drafting against none, on two tasks", default=False)
    llama_bench: str | None = keyword(_PATH, "also time this llama-bench, in turn")
    transformers: bool = keyword(SWITCH, "also time transformers, in turn", default=False)
    exllamav2: bool = keyword(SWITCH, "also time exllamav2's own generator, in turn", default=False)

    def __post_init__(self) -> None:
        check_keywords(self)
        if self.model and self.shape:
            raise ExlkitError("Give a model or a shape, not both.")
        if not self.shape and (self.format or self.bits or self.group_size):
            raise ExlkitError("format, bits and group_size describe random weights. Add --shape.")

    def cases(self) -> list[Case]:
        cases = []
        for depth in self.n_depth:
            cases += [Case(count, 0, depth) for count in self.n_prompt if count]
            cases += [
                Case(0, count, depth, streams)
                for streams in self.streams
                for count in self.n_gen
                if count
            ]
        if not cases:
            raise ExlkitError("-p and -n are both 0, which leaves nothing to measure.")
        return cases
