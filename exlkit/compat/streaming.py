"""exllamav2's streaming generator."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from exlkit.compat.settings import Settings, as_options
from exlkit.compat.tensors import as_row, as_tensor
from exlkit.compat.tokenizer import Tokenizer
from exlkit.generation.options import Options
from exlkit.generation.reply import Reply, StopConditions
from exlkit.generation.results import Chunk, TokenLogprob
from exlkit.model import Model
from exlkit.util.errors import ExlkitError


class StreamingGenerator:
    """`ExLlamaV2StreamingGenerator`, over a model from `exlkit.load`."""

    def __init__(self, model: Model) -> None:
        self.model, self.tokenizer = model, Tokenizer(model)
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
        return as_row(self._sequence) if self._sequence else None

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
        ids = as_row([token for one in released for token in one.token_ids])
        step = {"chunk": text, "eos": reason is not None, "chunk_token_ids": ids}
        return step | self._probabilities([one for held in released for one in held.logprobs or ()])

    def _probabilities(self, logprobs: Sequence[TokenLogprob]) -> dict[str, Any]:
        found = {}
        if self._returns_probabilities:
            found["probs"] = as_tensor(
                np.exp([[one.logprob for one in logprobs]], dtype=np.float32)
            )
        if self._top_count:
            tokens = np.zeros((1, len(logprobs), self._top_count), np.int64)
            probabilities = np.zeros(tokens.shape, np.float32)
            for row, one in enumerate(logprobs):
                tokens[0, row, : len(one.top)] = list(one.top)
                probabilities[0, row, : len(one.top)] = np.exp(list(one.top.values()))
            found |= {"top_probs": as_tensor(probabilities), "top_tokens": as_tensor(tokens)}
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
            options = as_options(self._settings, ban_tokens, self.model.info.vocab_size)
            options |= self._request
            self._chunks = None  # dropping it cancels it
            stream = self.model.stream(self._sequence, read_ahead=32, **options)
            stream.wait()
            self._chunks, self._started_with = stream, state
        return self._chunks
