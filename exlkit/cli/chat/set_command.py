"""The chat's /set command, which changes an option between two messages."""

from exlkit.cli import file_values, flags, prompts
from exlkit.cli.chat.paths import path_argument
from exlkit.cli.chat.session import Session
from exlkit.cli.option_values import VALUE_TYPES, read_option, read_switch
from exlkit.cli.terminal import note
from exlkit.generation.options import CONSTRAINTS
from exlkit.util.errors import ExlkitError, did_you_mean, short_repr

SETTABLE_NAMES = ["system", "system_file", "think", *VALUE_TYPES]


def set_value(session: Session, argument: str) -> None:
    """Carry out `/set NAME VALUE`, and then list what is set."""
    name, _, text = argument.partition(" ")
    name = name.replace("-", "_")
    text = text.strip()
    if name == "system":
        file_values.warn_if_system_names_file(text, "/set system_file")
        session.conversation.system = text or None
    elif name == "system_file":
        path = path_argument("/set system_file", text)
        session.conversation.system = file_values.read_system_file(str(path))
    elif name == "think":
        _set_thinking(session, text)
    elif name in VALUE_TYPES:
        _set_option(session, name, text)
    elif name:
        hint = did_you_mean(name, SETTABLE_NAMES)
        raise ExlkitError(f"There is no option named {name}. {hint}")
    values = {"system": session.conversation.system, **session.model.info.sampling_defaults}
    values |= session.options
    listed = (f"{key} {short_repr(value)}" for key, value in values.items() if value is not None)
    note(", ".join(listed))


def _set_option(session: Session, name: str, text: str) -> None:
    if text and file_values.may_name_file(VALUE_TYPES[name]):
        text = file_values.text_or_file(VALUE_TYPES[name], text)
    value = read_option(name, text)
    replaced = CONSTRAINTS if name in CONSTRAINTS and value is not None else (name,)
    options = {key: old for key, old in session.options.items() if key not in replaced}
    if value is not None:
        options[name] = value
    prompts.check_options(session.model, options, {})
    session.options = options


def _set_thinking(session: Session, text: str) -> None:
    options = dict(session.options)
    variables = dict(options.pop("chat_template_kwargs", {}))
    variables.pop(flags.THINKING_VARIABLE, None)
    if text:
        variables[flags.THINKING_VARIABLE] = read_switch("think", text)
    if variables:
        options["chat_template_kwargs"] = variables
    prompts.warn_if_thinking_is_fixed(session.model, options)
    session.options = options
