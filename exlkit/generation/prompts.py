"""Turns text, token ids or a chat into the tokens that the engine computes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from exlkit.chat.formatter import ChatFormatter
from exlkit.chat.infill import InfillEncoder
from exlkit.chat.messages import (
    Json,
    image_sources,
    normalize_messages,
    prompt_characters,
    text_of,
)
from exlkit.chat.options import ChatOptions
from exlkit.chat.reply_format import ReplyFormat
from exlkit.generation.options import Options, Prompt, constraint_name, with_changes
from exlkit.generation.placeholders import ImagePlaceholders
from exlkit.generation.prompt_images import ImageSource, PromptImages
from exlkit.text.table import TokenTable
from exlkit.text.tokenizer import Tokenizer
from exlkit.util.errors import PromptTooLongError, RequestError, errors_as, short_repr
from exlkit.util.keywords import is_integer
from exlkit.vision.images import open_image, open_image_or_video

# Text far beyond what could fit is refused before it is tokenised, which takes time and memory.
_SPARE_CHARACTERS = 1_000_000
_MAX_CHARACTERS_PER_TOKEN = 16
# Text up to this long is encoded in a few tens of milliseconds.
_QUICK_CHARACTERS = 50_000


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    tokens: list[int]
    images: PromptImages | None = None
    reply_format: ReplyFormat | None = None  # of a chat
    extra_eos_ids: frozenset[int] = frozenset()  # that end the middle, where there is a suffix


def is_chat(prompt: object) -> bool:
    """Return whether a prompt is a list of messages."""
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


class PromptEncoder:
    """Encodes and checks the prompts of one model. Any number of threads may use it at once."""

    def __init__(
        self,
        table: TokenTable,
        chat: ChatFormatter,
        images: ImageSource | None,
        *,
        vocab_size: int,
        context: int,
        text_only_class: str | None = None,
    ) -> None:
        self.table = table
        self.tokenizer = Tokenizer(table)
        self.chat = chat
        self.images = images
        self.vocab_size = vocab_size
        self.context = context
        self._placeholders = None if images is None else ImagePlaceholders(images, table, context)
        self._text_only_class = text_only_class  # of a model whose vision tower is not run

    def encode(self, prompt: Any, options: Options) -> EncodedPrompt:
        """Encode any kind of prompt. Whether it fits the context is left to `check_length`."""
        with errors_as(RequestError):
            if is_chat(prompt):
                _refuse_images_option(options)
                return self._encode_chat(prompt, options)
            _refuse_chat_options(options)
            if options.suffix:
                return self._encode_infill(prompt, options.suffix)
            return self._encode_raw(prompt, options.images)

    def snapshot_if_slow(self, prompt: Any, options: Options) -> tuple[Prompt, Options] | None:
        """Return a request that another thread can encode later, or None to encode it at once.

        The snapshot depends on no list, file or image that the caller may change or close. Whatever
        is quick to find wrong with the request is raised here.
        """
        negative = options.negative_prompt
        has_slow_negative = negative is not None and self._is_slow(negative, options)
        if not (options.images or has_slow_negative or self._is_slow(prompt, options)):
            return None
        with errors_as(RequestError):
            snapshot = self._snapshot(prompt, options)
            changes = {
                "images": [open_image_or_video(source) for source in options.images],
                "negative_prompt": negative and self._snapshot(negative, options),
            }
        return snapshot, with_changes(options, changes)

    def checked_ids(self, ids: Any, name: str) -> list[int]:
        """Return a list, array or tensor of token ids as a new list. `name` is for errors."""
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(ids, list | tuple | range):
            raise RequestError(f"{name} is {short_repr(ids)}, and should be a list of token ids.")
        # A loop over `Model.logits` passes its whole sequence at each step, so this is kept in C.
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < self.vocab_size:
            return list(ids)
        for token in ids:
            if not is_integer(token) or not 0 <= token < self.vocab_size:
                raise self._bad_id_error(token, name)
        return [int(token) for token in ids]

    def check_length(self, length: int, reply_tokens: int) -> None:
        """Raise unless a prompt of this length leaves room for so many tokens of reply."""
        if length == 0:
            raise RequestError("The prompt is empty. The model needs at least one token.")
        if length + reply_tokens <= self.context:
            return
        reply = ""
        if reply_tokens == 1:
            reply = ", which must hold the reply too"
        elif reply_tokens > 1:
            reply = f", which must hold {reply_tokens} tokens of reply too"
        raise PromptTooLongError(
            f"The prompt has {length} tokens, and the context is {self.context}{reply}. "
            "Shorten it, or load with a larger context (-l).",
            tokens=length,
            limit=self.context - reply_tokens,
        )

    def check_size(self, characters: int) -> None:
        """Raise for text that is too long to be worth tokenising."""
        limit = _SPARE_CHARACTERS + _MAX_CHARACTERS_PER_TOKEN * self.context
        if characters > limit:
            raise PromptTooLongError(
                f"The prompt has {characters:,} characters, and the limit for a context of "
                f"{self.context} tokens is {limit:,}. Shorten it, or load with a larger context.",
                tokens=characters // _MAX_CHARACTERS_PER_TOKEN,
                limit=self.context - 1,
            )

    def _is_slow(self, prompt: Any, options: Options) -> bool:
        if isinstance(prompt, str):
            characters = len(prompt) + len(options.suffix or "")
        elif is_chat(prompt):
            messages = self._checked_messages(prompt, options)
            if image_sources(messages):
                return True
            characters = _chat_characters(messages, options)
        else:
            return False
        # Text that is sure not to fit is encoded at once, so that the call itself raises.
        return _QUICK_CHARACTERS < characters <= _MAX_CHARACTERS_PER_TOKEN * self.context

    def _snapshot(self, prompt: Any, options: Options) -> Prompt:
        if isinstance(prompt, str):
            return prompt
        if not is_chat(prompt):
            return self._raw_ids(prompt)
        return [_with_opened_images(message) for message in self._checked_messages(prompt, options)]

    def _encode_infill(self, prompt: Any, suffix: str) -> EncodedPrompt:
        if not isinstance(prompt, str):
            raise RequestError(f"suffix needs a prompt that is text, not {short_repr(prompt)}.")
        self.check_size(len(prompt) + len(suffix))
        tokens = self.checked_ids(self._infill.encode(prompt, suffix), "The prompt")
        return EncodedPrompt(tokens, extra_eos_ids=self._infill.eos_ids)

    @cached_property
    def _infill(self) -> InfillEncoder:
        return InfillEncoder(self.table)

    def _encode_raw(self, prompt: Any, sources: Sequence[Any]) -> EncodedPrompt:
        placeholders = self._placeholders
        if not sources:
            tokens = self._raw_ids(prompt)
            if placeholders is not None and placeholders.token_id in tokens:
                raise placeholders.stray_error()
            return EncodedPrompt(tokens)
        if placeholders is None:
            raise self._text_only_error("the request")
        images = placeholders.encode_images(sources)
        tokens = self._raw_ids(images.expand_raw(prompt) if isinstance(prompt, str) else prompt)
        return EncodedPrompt(tokens, images.place(tokens))

    def _raw_ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            self.check_size(len(prompt))
            prompt = self.tokenizer.encode(prompt)
        elif not (isinstance(prompt, list | tuple | range) or hasattr(prompt, "tolist")):
            raise RequestError(
                f"The prompt is {short_repr(prompt)}, and should be a string, a list of token "
                "ids or a list of messages."
            )
        return self.checked_ids(prompt, "The prompt")

    def _checked_messages(self, prompt: Any, options: Options) -> list[Json]:
        if options.suffix:
            raise RequestError("suffix goes with a raw prompt (--raw), and this one is a chat.")
        messages = normalize_messages(prompt)
        self.check_size(_chat_characters(messages, options))
        if self._placeholders is None:
            if image_sources(messages):
                raise self._text_only_error("a message")
            return messages
        placeholder = self._placeholders.spelling
        if any(placeholder in text_of(message["content"]) for message in messages):
            raise self._placeholders.stray_error()
        return messages

    def _encode_chat(self, prompt: Any, options: Options) -> EncodedPrompt:
        messages = self._checked_messages(prompt, options)
        placeholders = self._placeholders
        if placeholders is None:
            tokens, reply_format = self.chat.encode(messages, _chat_options(options))
            return EncodedPrompt(self.checked_ids(tokens, "The prompt"), None, reply_format)

        images = placeholders.encode_images(image_sources(messages))
        expand = partial(images.expand_chat, self.chat.source)
        tokens, reply_format = self.chat.encode(messages, _chat_options(options), expand)
        tokens = self.checked_ids(tokens, "The prompt")
        # LLaVA's templates write no BOS, and leave it to the processor's tokenizer.
        if self.table.prefix_id is not None and tokens[:1] != [self.table.prefix_id]:
            tokens.insert(0, self.table.prefix_id)
        return EncodedPrompt(tokens, images.place(tokens), reply_format)

    def _text_only_error(self, holder: str) -> RequestError:
        if self._text_only_class is None:
            return RequestError(f"This model reads only text, and {holder} has an image.")
        return RequestError(
            f"{holder.capitalize()} has an image, and exlkit runs only the text model of "
            f"{self._text_only_class}, without its vision tower. Leave the image out."
        )

    def _bad_id_error(self, token: Any, name: str) -> RequestError:
        found = short_repr(token)
        if is_integer(token) and (spelling := self.table.spelling(token)):
            found += f" ({spelling})"
        return RequestError(
            f"{name} holds {found}, and this model's token ids are the whole numbers from 0 to "
            f"{self.vocab_size - 1}."
        )


def _chat_options(options: Options) -> ChatOptions:
    return ChatOptions(
        tools=options.tools,
        tool_choice=options.tool_choice,
        parallel_tool_calls=options.parallel_tool_calls,
        chat_template_kwargs=options.chat_template_kwargs,
        continue_final_message=options.continue_final_message,
        separate_reasoning=options.separate_reasoning,
        is_constrained=constraint_name(options) is not None,
    )


def _chat_characters(messages: Sequence[Json], options: Options) -> int:
    return prompt_characters(messages, options.tools, options.chat_template_kwargs)


def _refuse_chat_options(options: Options) -> None:
    """Raise for an option that a raw prompt could only ignore."""
    if options.tools:
        raise RequestError("tools are listed by the chat template, so the prompt must be a chat.")
    is_given = {
        "tool_choice": options.tool_choice not in (None, "auto", "none"),
        "chat_template_kwargs": bool(options.chat_template_kwargs),
        "continue_final_message": options.continue_final_message,
    }
    for name in is_given:
        if is_given[name]:
            raise RequestError(f"{name} needs the chat template, so the prompt must be a chat.")


def _refuse_images_option(options: Options) -> None:
    if options.images:
        raise RequestError(
            "images goes with a raw prompt, and this one is a chat. Give a message a part like "
            '{"type": "image", "image": PATH}.'
        )


def _with_opened_images(message: Json) -> Json:
    if isinstance(message["content"], str):
        return message
    parts = [
        {**part, "image": open_image(part["image"])} if part["type"] == "image" else part
        for part in message["content"]
    ]
    return {**message, "content": parts}
