"""`inspect --verify`: compares a model's logits on this machine's GPUs with the CPU backend's."""

import platform
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.loading.opening import ModelName
from exlkit.model import Model, load
from exlkit.util.errors import ExlkitError

_TEXT = (
    "The lighthouse stood at the end of a long stone pier, and every evening its keeper climbed "
    "the 112 steps to light the lamp. Ships that came from the north could see it from twenty "
    "miles away. In winter, when storms closed the harbour, he wrote down the height of each wave "
    "and the direction of the wind, so that the next keeper would know what to expect."
)
# Over 32 rows a pass takes other kernels than a decode step does.
_PROMPT_TOKENS = 48
_DECODE_STEPS = 12
# Within 200 steps of one shape, the backend captures its CUDA graphs and then replays them.
_WARM_UP_STEPS = 210
# By `cache_bits`, the largest relative error that rounding explains. A fault gives far more.
_LIMITS = {16: 0.06, 8: 0.06, 6: 0.15, 4: 0.25}
# The keywords that change what a model computes, and not only where.
_SHARED_KEYWORDS = ("rope_scale", "rope_yarn", "rope_alpha", "lora", "threads", "progress")
_PACKAGES = ("exlkit", "exllamav2", "torch", "flash-attn")


@dataclass(frozen=True, slots=True, kw_only=True)
class Verification:
    """The outcome of a comparison. An error is None where the GPUs' logits are not finite."""

    agrees: bool
    prompt_error: float | None
    decode_error: float | None
    limit: float
    same_top_tokens: int
    positions: int
    gpu_backend: str
    cpu_backend: str
    versions: dict[str, str]

    def __str__(self) -> str:
        errors = [
            "not finite" if error is None else f"{error:.4f}"
            for error in (self.prompt_error, self.decode_error)
        ]
        verdict = "the GPUs agree with the CPU"
        if not self.agrees:
            verdict = "THE GPUS DISAGREE WITH THE CPU. Use --backend cpu, and report this output."
        rows = {
            "Compared": f"{self.gpu_backend} with {self.cpu_backend}",
            "Difference": f"prompt {errors[0]}, decode {errors[1]}, of at most {self.limit}",
            "Top token": f"the same at {self.same_top_tokens} of {self.positions} positions",
            "Versions": ", ".join(f"{name} {version}" for name, version in self.versions.items()),
            "Verdict": verdict,
        }
        return "\n".join(f"{label:<14} {value}" for label, value in rows.items())


def verify(model: ModelName, keywords: Mapping[str, Any]) -> Verification:
    """Run a short prompt and some decode steps on the GPUs, and then on the CPU.

    `keywords` are those of `load`. Only one copy of the model is loaded at a time.
    """
    if keywords.get("backend") == "cpu":
        raise ExlkitError("--verify compares the GPUs with the CPU. Leave out --backend cpu.")
    gpu_keywords: dict[str, Any] = {**keywords, "backend": "exllamav2", "reuse_prefix": True}
    with load(model, **gpu_keywords) as on_gpus:
        context = on_gpus.info.context
        token_ids = on_gpus.tokenizer.encode(_TEXT)[: min(_PROMPT_TOKENS + _DECODE_STEPS, context)]
        prompt_length = max(1, len(token_ids) - _DECODE_STEPS)
        found = _prompt_and_steps(on_gpus, token_ids, prompt_length)

    # The context is kept because some RoPE scalings depend on it.
    cpu_keywords = {name: keywords[name] for name in _SHARED_KEYWORDS if name in keywords}
    with load(model, backend="cpu", context=context, **cpu_keywords) as on_cpu:
        expected = on_cpu.logits(token_ids)

    prompt_error = _relative_error(found[:prompt_length], expected[:prompt_length])
    decode_error = _relative_error(found[prompt_length:], expected[prompt_length:])
    limit = _LIMITS[keywords.get("cache_bits") or 16]
    return Verification(
        agrees=all(error is not None and error <= limit for error in (prompt_error, decode_error)),
        prompt_error=prompt_error,
        decode_error=decode_error,
        limit=limit,
        same_top_tokens=int((found.argmax(axis=1) == expected.argmax(axis=1)).sum()),
        positions=len(token_ids),
        gpu_backend=on_gpus.backend,
        cpu_backend=on_cpu.backend,
        versions=_versions(),
    )


def _prompt_and_steps(
    model: Model, token_ids: list[int], prompt_length: int
) -> NDArray[np.float32]:
    """Return a row of logits for each token: the prompt's from one pass, the rest from one each."""
    for _ in range(_WARM_UP_STEPS):
        model.logits(token_ids[:1])
    rows = [model.logits(token_ids[:prompt_length])]
    for end in range(prompt_length + 1, len(token_ids) + 1):
        rows.append(model.logits(token_ids[:end], last=1))
    return np.concatenate(rows)


def _relative_error(found: NDArray[np.float32], expected: NDArray[np.float32]) -> float | None:
    """Compare rows less their means, since a common offset changes no probability."""
    if not np.isfinite(found).all():
        return None
    found = found - found.mean(axis=1, keepdims=True)
    expected = expected - expected.mean(axis=1, keepdims=True)
    return round(float(np.linalg.norm(found - expected) / np.linalg.norm(expected)), 5)


def _versions() -> dict[str, str]:
    versions = {"Python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = "not installed"
    versions["CUDA"] = sys.modules["torch"].version.cuda or "none"
    return versions
