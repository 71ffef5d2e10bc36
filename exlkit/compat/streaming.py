"""exllamav2's streaming generator."""

import copy
import random
import threading
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from exlkit.compat.dynamic import DynamicGenerator
from exlkit.compat.dynamic_job import READ_AHEAD, listed_stops
from exlkit.compat.sampling import Outputs, SampledToken, Sampling, as_tensors, check_settings
from exlkit.compat.settings import Settings
from exlkit.compat.tensors import Tensor, as_row, only_row
from exlkit.compat.tokenizer import Tokenizer
from exlkit.compat.unsupported import (
    WarnsOfIgnoredAttributes,
    adapter_name,
    not_implemented,
    refuse_arguments,
)
from exlkit.generation.options import Options
from exlkit.generation.reply import Reply, StopConditions
from exlkit.generation.results import Chunk, Metrics
from exlkit.generation.stream import Stream
from exlkit.model import Model
from exlkit.util.errors import BackendError, ExlkitError, RequestError

# What this generator calls each of the dynamic generator's outputs.
_RESULT_KEYS = {
    "token_ids": "chunk_token_ids",
    "token_probs": "probs",
    "top_k_probs": "top_probs",
    "top_k_tokens": "top_tokens",
    "logits": "logits",
}


class StreamingGenerator(WarnsOfIgnoredAttributes):
    """`ExLlamaV2StreamingGenerator`, over a model from `exlkit.load`.

    The engine runs a few tokens ahead of the caller. When the settings change in the middle of a
    reply, those tokens are dropped, and a new request goes on from the caller's last token.
    """

    _SETTABLE = frozenset(["model", "tokenizer", "settings", "stop_tokens", "stop_strings"])

    def __init__(self, model: Model, **unsupported: Any) -> None:
        refuse_arguments(unsupported)
        self.model = model
        self.tokenizer = Tokenizer(model)
        self.settings = Settings()
        self.stop_tokens: set[int] = set(model.info.eos_token_ids)
        self.stop_strings: set[str] = set()
        self._has_warned_of_eos = False

        # What `begin_stream_ex` sets for one reply.
        self._sequence: list[int] = []
        self._outputs = Outputs()
        self._options: dict[str, Any] = {}
        self._healed_bytes = b""  # of the prompt's last token, until it has been sampled again

        self._reply: Reply | None = None
        self._reply_stops: set[str | int] = set()
        self._held: list[SampledToken] = []  # tokens whose text the reply is holding back

        self._request: _Request | None = None
        self._draft_counts = _DraftCounts()

    @property
    def sequence_ids(self) -> Tensor | None:
        """The prompt and every token since, with shape (1, n)."""
        return as_row(self._sequence) if self._sequence else None

    def full(self) -> bool:
        """Return whether the sequence has filled the context."""
        return len(self._sequence) >= self.model.info.context

    def warmup(self) -> None:
        """Run the model once, so that later timings leave out its first pass."""
        self.model.generate([0], max_tokens=2)

    def set_stop_conditions(self, stop_conditions: Iterable[str | int]) -> None:
        """Set the strings and token ids that end a reply, in place of the EOS tokens."""
        stops = Options(stop=listed_stops(stop_conditions)).stops
        self.stop_tokens = {stop for stop in stops if isinstance(stop, int)}
        self.stop_strings = {stop for stop in stops if isinstance(stop, str)}
        stop_ids = self.stop_tokens.union(map(self.model.tokenizer.token_to_id, self.stop_strings))
        if not self._has_warned_of_eos and stop_ids.isdisjoint(self.model.info.chat_eos_token_ids):
            self._has_warned_of_eos = True
            warnings.warn(
                "These stop conditions leave out EOS, so a reply will run on past its end. "
                "Add tokenizer.eos_token_id, unless that is what you want.",
                stacklevel=2,
            )

    def begin_stream(
        self,
        input_ids: Tensor,
        gen_settings: Settings,
        token_healing: bool = False,
        loras: object = None,
        **others: Any,
    ) -> None:
        """Start a reply, as `begin_stream_ex` does."""
        self.begin_stream_ex(input_ids, gen_settings, token_healing, loras, **others)

    def begin_stream_ex(
        self,
        input_ids: Tensor,
        gen_settings: Settings,
        token_healing: bool = False,
        loras: object = None,
        *,
        return_probabilities: bool = False,
        return_top_tokens: int = 0,
        return_logits: bool = False,
        decode_special_tokens: bool = False,
        banned_strings: Sequence[str] | None = None,
        **unsupported: Any,
    ) -> None:
        """Start a reply to ids of shape (1, n). `loras` is the name of a loaded adapter.

        It returns when the prompt has been computed, so timing this call is fair. It raises
        `RequestError` for a bad prompt, and for a setting or an argument that is not implemented.
        """
        refuse_arguments(unsupported)
        _check_streaming_settings(gen_settings)
        self._options = {
            "adapter": adapter_name(self.model, loras),
            "banned_strings": banned_strings,
            "decode_special_tokens": decode_special_tokens,
        }
        self._sequence = only_row(input_ids)
        self._outputs = Outputs(return_probabilities, return_top_tokens, return_logits)
        self._healed_bytes = b""
        computed_ids = self.model.encode(self._sequence, token_healing=token_healing)
        if len(computed_ids) < len(self._sequence):
            self._healed_bytes = self.model.tokenizer.token_bytes(self._sequence[-1])
        self._reply = None
        self._held = []
        self.settings = gen_settings
        self._end_request()
        # The first token is sampled ahead, so that an error in the prompt's pass is raised here.
        self._current_request(ban_tokens=())

    def stream(self) -> tuple[Any, ...]:
        """Return the next text, whether the reply has ended, and the text's token ids.

        Their probabilities and their logits follow, where `begin_stream_ex` asked for them.
        """
        if self._outputs.top_tokens:
            raise RequestError("return_top_tokens needs stream_ex(), not stream().")
        result = self.stream_ex()
        if "logits" in result:
            result["logits"] = result["logits"][0]
        return tuple(result.values())

    def stream_ex(self, ban_tokens: Sequence[int] | None = None) -> dict[str, Any]:
        """Sample one token, other than `ban_tokens`, and return "chunk", "eos" and the token ids.

        Ids wait while their text is held back, and those of a stop condition are dropped.
        """
        if not self._sequence:
            raise RequestError("There is no stream yet. Call begin_stream first.")
        if self.full():
            raise RequestError(
                f"The stream has ended, with {len(self._sequence)} tokens in a context of "
                f"{self.model.info.context}. Check full(), and begin again with a shorter prompt."
            )
        prompt_bytes = len(self._healed_bytes)
        sampled = self._sample(ban_tokens or ())
        if not prompt_bytes:  # a healed token counts as the prompt's
            self._held.append(sampled)

        reply, freed_text = self._current_reply()
        text, finish_reason = reply.push(sampled.token, prompt_bytes)
        released: list[SampledToken] = []
        if finish_reason is not None:
            self._held = []
            self._reply = None
        elif not reply.is_holding:
            released = self._held
            self._held = []
        result = {"chunk": freed_text + text, "eos": finish_reason is not None}
        for key, tensor in as_tensors(released, self._outputs, self.model.info.vocab_size).items():
            result[_RESULT_KEYS[key]] = tensor
        return result

    def generate_simple(
        self,
        prompt: str | list[str],
        gen_settings: Settings,
        num_tokens: int,
        seed: int | None = None,
        token_healing: bool = False,
        encode_special_tokens: bool = False,
        decode_special_tokens: bool = False,
        loras: object = None,
        stop_token: int | None = -1,
        add_bos: bool = False,
        abort_event: threading.Event | None = None,
        *,
        completion_only: bool = False,
        **unsupported: Any,
    ) -> Any:
        """Return a prompt with its completion, or a list of them for a list of prompts.

        A completion ends at `stop_token`, which is EOS for -1 and nothing for None. The stop
        conditions of the streaming calls do not apply.
        """
        if seed is not None:
            random.seed(seed)
        if stop_token == -1:
            stop_token = self.tokenizer.eos_token_id
        if abort_event is not None:
            abort_event.clear()
        generator = DynamicGenerator(self.model)
        generator.tokenizer = self.tokenizer
        if loras:
            generator.set_loras(loras)
        completions = generator.generate(
            prompt,
            num_tokens,
            gen_settings=gen_settings,
            token_healing=token_healing,
            encode_special_tokens=encode_special_tokens,
            decode_special_tokens=decode_special_tokens,
            stop_conditions=[] if stop_token is None else [stop_token],
            add_bos=add_bos,
            abort_event=abort_event,
            completion_only=completion_only,
            **unsupported,
        )
        if completions is None:
            return "" if isinstance(prompt, str) else [""] * len(prompt)
        return completions

    def reset_sd_stats(self) -> None:
        """Start counting for `get_sd_stats` afresh."""
        if self._request is not None and self._request.first_chunk is None:
            self._end_request()
        self._draft_counts = _DraftCounts()

    def get_sd_stats(self) -> tuple[float, float, int, int, int]:
        """Return the efficiency and accuracy of drafts, and the total, drafted and accepted tokens.

        The counts include the few tokens by which the engine has run ahead.
        """
        self._end_request()
        counts = self._draft_counts
        efficiency = counts.accepted / counts.total if counts.total else 0.0
        accuracy = counts.accepted / counts.drafted if counts.drafted else 0.0
        return efficiency, accuracy, counts.total, counts.drafted, counts.accepted

    def _sample(self, ban_tokens: Sequence[int]) -> SampledToken:
        """Take the next token from the engine, and add it to the sequence."""
        request = self._current_request(ban_tokens)
        self._request = None  # so that the next call starts again if this one raises
        chunk = request.first_chunk or next(request.stream, None)
        if chunk is None or not chunk.token_ids:
            raise BackendError("The model was closed in the middle of the reply.")
        request.first_chunk = None
        self._request = request

        if self._healed_bytes:
            self._healed_bytes = b""
            self._sequence.pop()
        sampled = request.sampling.take(chunk, position=len(self._sequence))
        self._sequence.append(sampled.token)
        if self.settings.mirostat and sampled.mirostat_mu is not None:
            self.settings.mirostat_mu = [sampled.mirostat_mu]
            request.state["mirostat_mu"] = [sampled.mirostat_mu]
        return sampled

    def _current_request(self, ban_tokens: Sequence[int]) -> "_Request":
        """Return the running request, or a new one if that was started with other settings."""
        state = _sampling_state(self.settings, ban_tokens)
        if self._request is None or self._request.state != state:
            self._end_request()
            _check_streaming_settings(self.settings)
            sampling = Sampling(
                self.model, self.tokenizer, self.settings, self._outputs, ban_tokens=ban_tokens
            )
            # Stop conditions are applied here, since a caller may stream on past one.
            stream = self.model.stream(
                self._sequence,
                ignore_eos=True,
                token_healing=bool(self._healed_bytes),
                read_ahead=READ_AHEAD,
                **self._options,
                **sampling.options,
            )
            self._request = _Request(stream, sampling, state, first_chunk=next(stream, None))
        return self._request

    def _end_request(self) -> None:
        request = self._request
        self._request = None
        if request is not None:
            request.stream.cancel()
            # An error that the caller has not reached lies among the tokens that are dropped.
            with suppress(ExlkitError):
                self._draft_counts.add(request.stream.result.metrics)

    def _current_reply(self) -> tuple[Reply, str]:
        """Return the reply, and any held text that a change of the stop conditions has freed."""
        stops: set[str | int] = {*self.stop_tokens, *self.stop_strings}
        if self._reply is not None and stops == self._reply_stops:
            return self._reply, ""
        shows_special = self._options["decode_special_tokens"]
        conditions = StopConditions(self.model.tokenizer, list(stops), shows_special)
        self._reply_stops = stops
        if self._reply is None:
            self._reply = Reply(conditions)
        return self._reply, self._reply.change_stops(conditions)


@dataclass(slots=True)
class _Request:
    stream: Stream
    sampling: Sampling
    state: dict[str, Any]  # the settings that it was started with
    first_chunk: Chunk | None  # until the caller has taken it


@dataclass(slots=True)
class _DraftCounts:
    total: int = 0
    drafted: int = 0
    accepted: int = 0

    def add(self, metrics: Metrics) -> None:
        self.total += metrics.generated_tokens
        self.drafted += metrics.drafted_tokens
        self.accepted += metrics.accepted_tokens


def _check_streaming_settings(settings: Settings) -> None:
    check_settings(settings)
    if settings.cfg_scale is not None:
        raise not_implemented("cfg_scale", "the setting cfg_scale in the streaming generator")


def _sampling_state(settings: Settings, ban_tokens: Sequence[int]) -> dict[str, Any]:
    """Return a copy of all that decides the next token, which can be compared with `==`."""
    state: dict[str, Any] = {"ban_tokens": set(ban_tokens)}
    for name, value in vars(settings).items():
        if name == "token_bias" and value is not None:
            state[name] = np.asarray(value, np.float32).tobytes()
        else:
            state[name] = copy.copy(value)
    return state
