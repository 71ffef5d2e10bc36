"""What to measure, and on which models. These keywords are `exlkit bench`'s flags and TOML keys."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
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


def _several(item_type: ValueType) -> ValueType:
    """Return the type of a list without repeats, whose flag may be given several times."""

    def accept(value: Any) -> tuple[Any, ...]:
        items = value if isinstance(value, list | tuple) else [value]
        require(len(items) > 0)
        return tuple(dict.fromkeys(map(item_type.accept, items)))

    return replace(item_type, accept=accept, repeats=True)


def _comma_separated(item_type: ValueType, expected: str, metavar: str = "N,...") -> ValueType:
    """Return the type of a list without repeats, which a flag gives with commas."""

    def parse(text: str) -> list[Any]:
        assert item_type.parse is not None
        return [item_type.parse(part.strip()) for part in text.split(",")]

    return ValueType(expected, _several(item_type).accept, parse, metavar)


def _counts(least: int, most: int = 1 << 24) -> ValueType:
    expected = f"whole numbers from {least} to {most}, such as 2,4"
    return _comma_separated(integer(least, most), expected)


def _choices(*choices: str | int) -> ValueType:
    item_type = one_of(*choices)
    expected = f"{item_type.expected}, or several of them with commas between"
    return _comma_separated(item_type, expected, f"{item_type.metavar},...")


MODELS = _several(replace(TEXT, metavar="MODEL"))
THREADS = _counts(1, 1024)
CACHE_BITS = _choices(16, 8, 6, 4)
_PATH = replace(TEXT, metavar="PATH")
_URLS = _several(replace(TEXT, metavar="URL"))

# The first release took one value for each of these, and its results stored that value bare.
_STORED_BARE = ("model", "format", "bits", "cache_bits")
# For each key that means nothing alone, the key that it qualifies.
_NEEDS = {
    "llama_bench_flags": "llama_bench",
    "reference": "text",
    "text_tokens": "text",
    "clients": "url",
    "api_key": "url",
}
_ONLY_FOR_MODELS = (
    "llama_bench",
    "transformers",
    "exllamav2",
    "lora_rank",
    "text",
    "interleave",
    "keep",
)


@dataclass(frozen=True, slots=True)
class Case:
    """The test of one row. Exactly one of `prompt` and `generate` is above 0."""

    prompt: int
    generate: int
    depth: int = 0
    streams: int = 1

    @property
    def name(self) -> str:
        """The name that llama-bench would give it, such as pp512 or tg128 @ d2048."""
        name = f"pp{self.prompt}" if self.prompt else f"tg{self.generate}"
        if self.streams > 1:
            name += f" x{self.streams}"
        if self.depth:
            name += f" @ d{self.depth}"
        return name

    @property
    def timed_tokens(self) -> int:
        """The tokens of one stream that count towards the rate."""
        return self.prompt + self.generate

    @property
    def context(self) -> int:
        return self.depth + self.timed_tokens + 2


@dataclass(frozen=True, slots=True, kw_only=True)
class Suite:
    """A benchmark run. Every combination of the listed values is measured."""

    model: Sequence[str] | None = keyword(
        MODELS, "a folder or a hub name; repeat it for several (the starter model)", short="-m"
    )
    shape: str | None = keyword(one_of(*SHAPES), "random weights in this shape, not a model")
    format: Sequence[str] | None = keyword(
        _choices("gptq", "exl2", "awq", "fp16"), "of the shape (gptq)"
    )
    bits: Sequence[int] | None = keyword(_choices(2, 3, 4, 5, 6, 8), "of the shape (4)")
    group_size: int | None = keyword(
        one_of(32, 64, 128), "of the shape; without it, exl2 mixes widths at 3 and 4 bits"
    )
    n_prompt: Sequence[int] = keyword(_counts(0), "prompt lengths; 0 is none (512)", short="-p")
    n_gen: Sequence[int] = keyword(_counts(0), "tokens to decode; 0 is none (128)", short="-n")
    n_depth: Sequence[int] = keyword(_counts(0), "tokens already in the cache (0)", short="-d")
    streams: Sequence[int] = keyword(_counts(1, 256), "streams decoding at once (1)")
    threads: Sequence[int] | None = keyword(THREADS, "CPU threads (one a core)", short="-t")
    cache_bits: Sequence[int] | None = keyword(CACHE_BITS, "bits in the cache (16)")
    repetitions: int = keyword(integer(1), "timed runs of each row (5)", short="-r")
    interleave: bool = keyword(
        SWITCH, "hold all the models in memory, and alternate their runs", default=False
    )
    keep: str | None = keyword(_PATH, "a folder in which to keep and reuse the random weights")
    lora_rank: int | None = keyword(integer(1, 1024), "time a random adapter against none")
    text: str | None = keyword(_PATH, "also measure each model's perplexity on this file")
    text_tokens: int | None = keyword(integer(2), "score only this many tokens of the text")
    reference: str | None = keyword(_PATH, "also measure KL divergence from this model")
    kernels: bool = keyword(SWITCH, "time the CPU kernels alone, not a model", default=False)
    drafts: bool = keyword(SWITCH, "time drafting against none, on two tasks", default=False)
    llama_bench: str | None = keyword(_PATH, "also time this llama-bench, in turn")
    llama_bench_flags: str | None = keyword(TEXT, 'more flags for it, as in ="-rtr 1"')
    transformers: bool = keyword(SWITCH, "also time transformers, in turn", default=False)
    exllamav2: bool = keyword(SWITCH, "also time exllamav2's own generator, in turn", default=False)
    url: Sequence[str] | None = keyword(
        _URLS, "time this OpenAI-compatible server, not a model; repeat it for several"
    )
    clients: Sequence[int] | None = keyword(_counts(1, 1024), "clients that call it at once (1)")
    api_key: str | None = keyword(replace(TEXT, metavar="KEY"), "the server's key")

    def __post_init__(self) -> None:
        check_keywords(self)
        if self.model and self.shape:
            raise ExlkitError("Give a model or a shape, not both.")
        has_random_weights = self.shape or self.kernels
        if not has_random_weights and (self.format or self.bits or self.group_size):
            raise ExlkitError("format, bits and group_size describe random weights. Add --shape.")

    def warnings(self) -> list[str]:
        """Return a warning for each key that has no effect beside the others."""
        warnings = []
        for key, needed in _NEEDS.items():
            if getattr(self, key) and not getattr(self, needed):
                warnings.append(f"{flag_of(key)} has no effect without {flag_of(needed)}.")
        # Of these, the first that is set decides what runs.
        modes = [mode for mode in ("url", "kernels", "drafts") if getattr(self, mode)]
        if modes:
            ignored = [*modes[1:], *_ONLY_FOR_MODELS]
            if modes[0] == "kernels":
                ignored += ["model", "cache_bits", "format"]
            given = [key for key in ignored if getattr(self, key)]
            if not self.url:  # which refuses a depth, and takes streams as clients
                if any(self.n_depth or ()):
                    given.append("n_depth")
                if max(self.streams or [1]) > 1:
                    given.append("streams")
            warnings += [f"{flag_of(key)} has no effect with {flag_of(modes[0])}." for key in given]
        return warnings

    def as_settings(self) -> dict[str, Any]:
        """Return the values to store with the results, which leave out the server's key."""
        values = asdict(self)
        del values["api_key"]
        for key in _STORED_BARE:
            if values[key] is not None and len(values[key]) == 1:
                values[key] = values[key][0]
        return values

    def cases(self) -> list[Case]:
        """Return the tests to run on each model, in the order of their rows."""
        cases = []
        for depth in self.n_depth:
            cases += [Case(count, 0, depth) for count in self.n_prompt if count]
            for streams in self.streams:
                cases += [Case(0, count, depth, streams) for count in self.n_gen if count]
        if not cases:
            raise ExlkitError("-p and -n are both 0, which leaves nothing to measure.")
        return cases


def flag_of(key: str) -> str:
    """Return the flag that sets a keyword."""
    return "--" + key.replace("_", "-")
