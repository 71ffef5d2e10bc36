"""The bodies of /tokenize, /detokenize and /tokenizer_info, as vLLM has them."""

from exlkit.server.body import Json
from exlkit.server.requests import ALL_CHAT_FIELDS, parse_chat
from exlkit.server.service import Service
from exlkit.util.errors import RequestError
from exlkit.util.files import JsonObject

# A larger context raises this limit to its own size.
MAX_DETOKENIZED_TOKENS = 250_000

_TEXT_FIELDS = ("model", "prompt", "add_special_tokens", "return_token_strs")
_CHAT_FIELDS = ALL_CHAT_FIELDS | {"add_special_tokens", "return_token_strs"}


def tokenize(service: Service, body: Json) -> Json:
    """Return the tokens of a text, or those that a chat request with these fields would compute."""
    model = service.model
    is_chat = body.get("messages") is not None
    known = _CHAT_FIELDS if is_chat else _TEXT_FIELDS
    fields = JsonObject("The request", service.field_filter.apply(body, known))
    if is_chat:
        if fields.get_bool("add_special_tokens", False):
            raise fields.invalid("add_special_tokens", "false, as a chat's template writes them")
        chat = {name: value for name, value in fields.values.items() if name in ALL_CHAT_FIELDS}
        request = parse_chat(chat, service.system)
        tokens = model.encode(request.prompts[0], **service.keywords_for(request))
    else:
        text = fields.get_str("prompt")
        tokens = model.encode(text)  # unlike the tokenizer, this refuses a text that is huge
        if not fields.get_bool("add_special_tokens", True):
            tokens = model.tokenizer.encode(text, add_bos=False)
    spellings = None
    if fields.get_bool("return_token_strs", False):
        spellings = [model.tokenizer.id_to_token(token) for token in tokens]
    return {
        "count": len(tokens),
        "max_model_len": model.info.context,
        "tokens": tokens,
        "token_strs": spellings,
    }


def detokenize(service: Service, body: Json) -> Json:
    """Return the text of some tokens, with special tokens spelled out."""
    info = service.model.info
    fields = JsonObject("The request", service.field_filter.apply(body, ["model", "tokens"]))
    tokens = fields.get_list("tokens")
    limit = max(MAX_DETOKENIZED_TOKENS, info.context)
    if len(tokens) > limit:
        raise RequestError(f"tokens has {len(tokens):,} ids, and the limit is {limit:,}.")
    are_ids = all(type(token) is int and 0 <= token < info.vocab_size for token in tokens)
    if not fields.has("tokens") or not are_ids:
        raise fields.invalid("tokens", f"a list of token ids from 0 to {info.vocab_size - 1}")
    return {"prompt": service.model.tokenizer.decode(tokens, decode_special_tokens=True)}


def tokenizer_info(service: Service) -> Json:
    """Return the spellings that lm-evaluation-harness needs to tokenise through the server."""
    tokenizer = service.model.tokenizer
    token_ids = {
        "bos_token": tokenizer.bos_token_id,
        "eos_token": tokenizer.eos_token_id,
        "pad_token": tokenizer.pad_token_id,
    }
    return {
        role: None if token is None else tokenizer.id_to_token(token)
        for role, token in token_ids.items()
    }
