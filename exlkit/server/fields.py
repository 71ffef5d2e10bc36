"""Brings a request's fields to exlkit's own spelling, and deals with those it does not have."""

import json
import logging
import threading
from collections.abc import Collection
from typing import Any

from exlkit.generation.options import MAX_LIST_CHARACTERS
from exlkit.server.body import Json
from exlkit.util.errors import RequestError, did_you_mean, short_repr

# These are accepted, and change nothing.
HINTS = (
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
    "verbosity",
)
# OpenAI's fields that ask for what exlkit cannot do. They are never ignored.
UNSUPPORTED = {
    "audio": "exlkit generates only text",
    "moderation": "exlkit has no moderation model",
    "web_search_options": "exlkit does not search the web",
}
# The names that vLLM, llama.cpp, Ollama, TabbyAPI and text-generation-webui have for our options.
ALIASES = {
    "ban_eos_token": "ignore_eos",
    "dry_penalty_last_n": "dry_range",
    "grammar_string": "grammar",
    "guided_choice": "choices",
    "guided_grammar": "grammar",
    "guided_json": "schema",
    "guided_regex": "regex",
    "json_schema": "schema",
    "max_new_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "rep_pen": "repetition_penalty",
    "repeat_penalty": "repetition_penalty",
    "sampler_seed": "seed",
    "stopping_strings": "stop",
    "typical": "typical_p",
}

# What front ends send for a box that was left empty. The field then counts as absent.
_BLANKS = {
    "dry_base": 0,
    "grammar": "",
    "grammar_string": "",
    "guided_grammar": "",
    "guided_json": {},
    "json_schema": {},
}
# How clients say "off", "no limit" or "random", and how exlkit does. None overrides a default.
_OFF_VALUES = {
    "dry_range": (-1, 0),
    "max_tokens": (-1, None),
    "repetition_penalty": (0, 1),
    "seed": (-1, None),
    "top_k": (-1, 0),
}
_MAX_LOGGED_NAMES = 500

_log = logging.getLogger(__name__)


class FieldFilter:
    """With `ignores_unknown`, an unknown field is logged once and dropped, instead of refused."""

    def __init__(self, ignores_unknown: bool) -> None:
        self._ignores_unknown = ignores_unknown
        self._logged_names: set[str] = set()
        self._lock = threading.Lock()

    def apply(self, body: Json, known: Collection[str]) -> Json:
        """Return the fields that a route knows, respelled. A null field counts as absent."""
        fields: Json = {}
        unknown = []
        for name, value in body.items():
            if value is None or name in HINTS or _is_same(value, _BLANKS.get(name)):
                continue
            if name in UNSUPPORTED:
                raise RequestError(f"{name} cannot be honoured: {UNSUPPORTED[name]}. Leave it out.")
            own_name = ALIASES.get(name, name)
            if own_name not in known:
                unknown.append(name[:100])
                continue
            own_value = _respell(own_name, value)
            if own_name in fields and fields[own_name] != own_value:
                raise RequestError(
                    f"{own_name} is given under two names, with different values. Send only one."
                )
            fields[own_name] = own_value
        if unknown and not self._ignores_unknown:
            raise RequestError(
                f"There is no option named {unknown[0]}. {did_you_mean(unknown[0], known)} To drop "
                "such fields, start the server with --ignore-unknown-fields."
            )
        self._log_once(unknown)
        return fields

    def _log_once(self, names: list[str]) -> None:
        with self._lock:
            room = _MAX_LOGGED_NAMES - len(self._logged_names)
            new_names = sorted(set(names) - self._logged_names)[:room]
            self._logged_names.update(new_names)
        if new_names:
            listed = ", ".join(map(short_repr, new_names))
            _log.warning("Ignoring fields that exlkit does not have: %s", listed)


def _respell(name: str, value: Any) -> Any:
    """Return exlkit's way to write a value that another server would take. Others pass as is."""
    if name in _OFF_VALUES:
        their_off, our_off = _OFF_VALUES[name]
        return our_off if _is_same(value, their_off) else value
    if name == "logit_bias" and isinstance(value, list):
        return _biases_from_pairs(value)
    if name == "dry_sequence_breakers" and isinstance(value, str) and value.startswith('["'):
        try:
            return json.loads(value[:MAX_LIST_CHARACTERS])
        except (ValueError, RecursionError):
            return value
    return value


def _biases_from_pairs(pairs: list[Any]) -> Any:
    """Read llama.cpp's `[[token, bias], ...]`, in which a bias of false bans the token."""
    biases = {}
    for pair in pairs:
        match pair:
            case [int(token), bias]:
                biases[token] = float("-inf") if bias is False else bias
            case _:
                return pairs
    return biases


def _is_same(value: Any, constant: Any) -> bool:
    """Compare as JSON does, in which false is not 0."""
    return not isinstance(value, bool) and bool(value == constant)
