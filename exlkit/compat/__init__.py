"""exllamav2's streaming-generator calls, on either backend. docs/gpu.md shows a port.

Token ids come back as torch tensors once the program has imported torch, and otherwise as NumPy
arrays of the same shape.
"""

import copy
import dataclasses
import random
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from exlkit.generation.options import Options
from exlkit.generation.reply import Reply, StopConditions
from exlkit.generation.results import Chunk, TokenLogprob
from exlkit.model import Model
from exlkit.text.literal import LiteralEncoder
from exlkit.text.tokenizer import checked_text
from exlkit.util.errors import ExlkitError, short_repr

__all__ = ["Settings", "StreamingGenerator"]

# Settings that exlkit does not implement. Only their defaults are accepted.
_UNSUPPORTED = (
    "token_repetition_range",
    "token_repetition_decay",
    "smoothing_factor",
    "min_temp",
    "max_temp",
    "top_a",
    "tfs",
    "skew",
    "temperature_last",
    "mirostat",
    "cfg_scale",
    "post_sampling_hooks",
    "dry_max_ngram",
    "xtc_ignore_tokens",
)
_SAME_NAME = (
    "dry_multiplier",
    "dry_base",
    "dry_allowed_length",
    "dry_range",
    "xtc_probability",
    "xtc_threshold",
)
_DRY_BREAKERS = list('.,!?<>[](){}\n\t"')


@dataclasses.dataclass(kw_only=True)
class Settings:
    """`ExLlamaV2Sampler.Settings`, with its defaults."""

    token_repetition_penalty: float = 1.025
    token_repetition_range: int = -1
    token_repetition_decay: int = 0
    token_frequency_penalty: float = 0.0
    token_presence_penalty: float = 0.0
    temperature: float = 0.8
    smoothing_factor: float = 0.0
    min_temp: float = 0.0
    max_temp: float = 0.0
    temp_exponent: float = 1.0
    top_k: int = 50
    top_p: float = 0.8
    top_a: float = 0.0
    min_p: float = 0.0
    tfs: float = 0.0
    typical: float = 0.0
    skew: float = 0.0
    temperature_last: bool = False
    mirostat: bool = False
    mirostat_tau: float = 1.5
    mirostat_eta: float = 0.1
    mirostat_mu: float | None = None
    token_bias: Any = None
    cfg_scale: float | None = None
    post_sampling_hooks: list[Any] = dataclasses.field(default_factory=list)
    dry_allowed_length: int = 2
    dry_base: float = 1.75
    dry_multiplier: float = 0.0
    dry_sequence_breakers: set[int] | None = None
    dry_range: int = 0
    dry_max_ngram: int = 20
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    xtc_ignore_tokens: frozenset[int] | None = None

    @staticmethod
    def greedy(**settings: Any) -> "Settings":
        plain: dict[str, Any] = {
            "temperature": 1.0,
            "token_repetition_penalty": 1.0,
            "top_p": 0.0,
            "top_k": 1,
        }
        return Settings(**(plain | settings))

    def clone(self) -> "Settings":
        return copy.copy(self)

    def greedy_clone(self) -> "Settings":
        return dataclasses.replace(self, top_k=1, top_p=0.0, token_bias=None)

    def disallow_tokens(self, tokenizer: "_Tokenizer", tokens: Iterable[int]) -> None:
        if self.token_bias is None:
            self.token_bias = _tensor(np.zeros(tokenizer.get_vocab_size(), np.float32))
        self.token_bias[list(tokens)] = -np.inf

    def allow_tokens(self, tokenizer: "_Tokenizer", tokens: Iterable[int | str]) -> None:
        ids = [tokenizer.single_id(one) if isinstance(one, str) else one for one in tokens]
        if self.token_bias is None:
            self.token_bias = _tensor(np.full(tokenizer.get_vocab_size(), -np.inf, np.float32))
        self.token_bias[ids] = 0.0


class _Tokenizer:
    """`ExLlamaV2Tokenizer`, with its defaults: no BOS, and special tokens read as plain text."""

    def __init__(self, model: Model) -> None:
        self._model, self._table = model, model.tokenizer._table
        special = [self._table.spelling(token) or "" for token in self._table.special_ids]
        self._plain = LiteralEncoder(self._table, special)
        named = self._table.id_of(self._table.named.get("eos_token", ""))
        self.bos_token_id = self._table.bos_id
        self.eos_token_id = next(iter(model.info.eos_token_ids), None) if named is None else named
        self.pad_token_id = self._table.id_of(self._table.named.get("pad_token", "")) or 0
        self.newline_token_id = self._table.encode("\n")[-1]
        self.bos_token, self.eos_token = (
            None if token is None else self._table.spelling(token)
            for token in (self.bos_token_id, self.eos_token_id)
        )

    def encode(
        self,
        text: str,
        add_bos: bool = False,
        add_eos: bool = False,
        encode_special_tokens: bool = False,
    ) -> Any:
        """Shape (1, n)."""
        encode = self._table.encode if encode_special_tokens else self._plain.encode
        ids = encode(checked_text(text))
        if add_bos and self.bos_token_id is not None and ids[:1] != [self.bos_token_id]:
            ids.insert(0, self.bos_token_id)
        if add_eos and self.eos_token_id is not None:
            ids.append(self.eos_token_id)
        return _row(ids)

    def decode(self, ids: Any, decode_special_tokens: bool = False) -> Any:
        """A string for one row of ids, and a list of them for a batch."""
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if ids and np.ndim(ids[0]):
            return [self.decode(row, decode_special_tokens) for row in ids]
        text = self._model.tokenizer.decode(ids, decode_special_tokens=decode_special_tokens)
        opens_with_space = self._table.vocabulary.adds_space and ids[:1] != [self.bos_token_id]
        return text.removeprefix(" ") if opens_with_space else text

    def single_id(self, token: str) -> int:
        if (found := self._table.id_of(token)) is None:
            raise ExlkitError(f"{short_repr(token)} is not one token of this model.")
        return found

    def single_token(self, token_id: int) -> Any:
        return _row([token_id])

    def num_tokens(self, text: str) -> int:
        return int(self.encode(text).shape[-1])

    def get_vocab_size(self) -> int:
        return self._model.info.vocab_size


class StreamingGenerator:
    """`ExLlamaV2StreamingGenerator`, over a model from `exlkit.load`."""

    def __init__(self, model: Model) -> None:
        self.model, self.tokenizer = model, _Tokenizer(model)
        self._stops: tuple[str | int, ...] = tuple(model.info.eos_token_ids)
        self._has_warned = False
        self._sequence: list[int] = []
        self._held: list[Chunk] = []
        self._settings = Settings()
        self._request: dict[str, Any] = {}
        self._returns_probabilities, self._top_count = False, 0
        self._reply = self._new_reply()
        self._chunks: Iterator[Chunk] | None = None
        self._started_with: tuple[Any, ...] = ()

    @property
    def sequence_ids(self) -> Any:
        """The prompt and every token since, with shape (1, n)."""
        return _row(self._sequence) if self._sequence else None

    def full(self) -> bool:
        return len(self._sequence) >= self.model.info.context

    def warmup(self) -> None:
        self.model.generate([0], max_tokens=2)

    def set_stop_conditions(self, stop_conditions: Iterable[str | int]) -> None:
        """Replaces the default, which is every EOS token."""
        self._stops = Options(stop=list(stop_conditions)).stops
        table = self.model.tokenizer._table
        ids = {table.id_of(stop) if isinstance(stop, str) else stop for stop in self._stops}
        if not self._has_warned and ids.isdisjoint(self.model.info.chat_eos_token_ids):
            self._has_warned = True
            warnings.warn(
                "These stop conditions leave out EOS, so a reply will run on past its end. "
                "Add tokenizer.eos_token_id, unless that is what you want.",
                stacklevel=2,
            )
        self._reply = self._new_reply()

    def begin_stream(
        self, input_ids: Any, gen_settings: Settings, token_healing: bool = False, **others: Any
    ) -> None:
        self.begin_stream_ex(input_ids, gen_settings, token_healing, **others)

    def begin_stream_ex(
        self,
        input_ids: Any,
        gen_settings: Settings,
        token_healing: bool = False,
        *,
        return_probabilities: bool = False,
        return_top_tokens: int = 0,
        decode_special_tokens: bool = False,
        banned_strings: Sequence[str] | None = None,
        **others: Any,
    ) -> None:
        """Returns when the prompt has been computed, so timing this call is fair."""
        for name, value in others.items():
            if value is not None and not (isinstance(value, int | list) and not value):
                raise ExlkitError(f"exlkit does not implement {name}. Leave it out.")
        ids = np.asarray(input_ids.tolist() if hasattr(input_ids, "tolist") else input_ids)
        if ids.ndim != 2 or len(ids) != 1:
            raise ExlkitError(f"input_ids has shape {ids.shape}, and should have shape (1, n).")
        self._sequence, self._held, self._settings = ids[0].tolist(), [], gen_settings
        self._returns_probabilities, self._top_count = return_probabilities, return_top_tokens
        self._request = {
            "token_healing": token_healing,
            "banned_strings": banned_strings,
            "decode_special_tokens": decode_special_tokens,
            "logprobs": return_top_tokens if return_probabilities or return_top_tokens else None,
            "logprobs_after_sampling": True,
        }
        self._reply, self._chunks = self._new_reply(), None
        self._follow_settings(())

    def stream(self) -> tuple[Any, ...]:
        """The next text, whether the reply has ended, its ids, and if asked their probabilities."""
        if self._top_count:
            raise ExlkitError("return_top_tokens needs stream_ex(), not stream().")
        return tuple(self.stream_ex().values())

    def stream_ex(self, ban_tokens: Sequence[int] | None = None) -> dict[str, Any]:
        """Ids wait while their text is held back, and those of a stop condition are dropped."""
        if not self._sequence:
            raise ExlkitError("There is no stream yet. Call begin_stream first.")
        chunk = None if self.full() else next(self._follow_settings(ban_tokens or ()), None)
        if chunk is None:
            raise ExlkitError(
                f"The stream has ended, with {len(self._sequence)} tokens in a context of "
                f"{self.model.info.context}. Check full(), and begin again with a shorter prompt."
            )
        (token,), healed = chunk.token_ids, b""
        if self._request.pop("token_healing", False):
            if len(self.model.encode(self._sequence, token_healing=True)) < len(self._sequence):
                healed = self.model.tokenizer.token_bytes(self._sequence[-1])
            del self._sequence[len(self._sequence) - bool(healed) :]
        self._sequence.append(token)
        self._held += [] if healed else [chunk]
        text, reason = self._reply.push(token, len(healed))
        released: list[Chunk] = []
        if reason:
            self._held, self._reply = [], self._new_reply()
        elif not self._reply.is_holding:
            released, self._held = self._held, []
        ids = _row([token for one in released for token in one.token_ids])
        step = {"chunk": text, "eos": reason is not None, "chunk_token_ids": ids}
        return step | self._probabilities([one for held in released for one in held.logprobs or ()])

    def _probabilities(self, logprobs: Sequence[TokenLogprob]) -> dict[str, Any]:
        found = {}
        if self._returns_probabilities:
            found["probs"] = _tensor(np.exp([[one.logprob for one in logprobs]], dtype=np.float32))
        if self._top_count:
            tokens = np.zeros((1, len(logprobs), self._top_count), np.int64)
            probabilities = np.zeros(tokens.shape, np.float32)
            for row, one in enumerate(logprobs):
                tokens[0, row, : len(one.top)] = list(one.top)
                probabilities[0, row, : len(one.top)] = np.exp(list(one.top.values()))
            found |= {"top_probs": _tensor(probabilities), "top_tokens": _tensor(tokens)}
        return found

    def _new_reply(self) -> Reply:
        shows_special = self._request.get("decode_special_tokens", False)
        return Reply(StopConditions(self.model.tokenizer, self._stops, shows_special))

    def _follow_settings(self, ban_tokens: Sequence[int]) -> Iterator[Chunk]:
        """The engine runs a little ahead. If the settings have changed, it goes back to here."""
        bias = self._settings.token_bias
        state = (
            {
                name: copy.copy(v)
                for name, v in vars(self._settings).items()
                if name != "token_bias"
            },
            None if bias is None else np.asarray(bias, np.float32).tobytes(),
            set(ban_tokens),
        )
        if self._chunks is None or state != self._started_with:
            options = _as_options(self._settings, ban_tokens, self.model.info.vocab_size)
            options |= self._request
            self._chunks = None  # dropping it cancels it
            stream = self.model.stream(self._sequence, read_ahead=32, **options)
            stream.wait()
            self._chunks, self._started_with = stream, state
        return self._chunks


def _as_options(settings: Settings, ban_tokens: Sequence[int], vocab_size: int) -> dict[str, Any]:
    defaults = vars(Settings())
    for name, value in vars(settings).items():
        if name not in defaults or (name in _UNSUPPORTED and value != defaults[name]):
            raise ExlkitError(f"exlkit does not implement the setting {name}, which is {value}.")
    bias = np.asarray([] if settings.token_bias is None else settings.token_bias)[:vocab_size]
    biases = {int(token): float(bias[token]) for token in np.flatnonzero(bias)}
    breakers = settings.dry_sequence_breakers
    return {
        "temperature": settings.temperature if settings.temperature >= 0.01 else 0,
        "top_k": settings.top_k,
        "top_p": settings.top_p or 1.0,
        "min_p": settings.min_p,
        "typical_p": settings.typical or 1.0,
        **{name: getattr(settings, name) for name in _SAME_NAME},
        "dry_sequence_breakers": _DRY_BREAKERS if breakers is None else breakers,
        "repetition_penalty": settings.token_repetition_penalty,
        "presence_penalty": settings.token_presence_penalty,
        "frequency_penalty": settings.token_frequency_penalty,
        "penalize_prompt": True,
        "logit_bias": biases | dict.fromkeys(ban_tokens, -np.inf),
        "seed": random.getrandbits(63),  # as there, random.seed() makes a run repeatable
        "ignore_eos": True,
    }


def _row(ids: list[int]) -> Any:
    return _tensor(np.array([ids], np.int64))


def _tensor(values: Any) -> Any:
    return sys.modules["torch"].from_numpy(values) if "torch" in sys.modules else values
