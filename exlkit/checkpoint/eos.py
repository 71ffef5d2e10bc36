"""Finds the tokens that end a reply, in every file that names one."""

from exlkit.text.table import TokenTable
from exlkit.util.files import JsonObject


def eos_by_file(
    config: JsonObject, generation: JsonObject, table: TokenTable
) -> dict[str, set[int]]:
    """Return the EOS ids that each file names, by file name.

    A model's files often disagree, and every id that any of them names counts.
    """
    ids_by_file = {
        config.file_name: _eos_ids(config) | _eos_ids(config.get_object("text_config")),
        generation.file_name: _eos_ids(generation),
    }
    for file in (table.config, table.token_map):
        spelling = table.named_in(file).get("eos_token")
        token = None if spelling is None else table.id_of(spelling)
        if token is not None:
            ids_by_file[file.file_name] = {token}
    return {name: ids for name, ids in ids_by_file.items() if ids}


def token_problems(by_file: dict[str, set[int]], table: TokenTable, vocab_size: int) -> list[str]:
    """Return a message for each BOS or EOS id that shows the files to be of different models."""
    # An EOS that the tokenizer defines and the model lacks is only worth a warning.
    suspects = [
        (f"{name} gives EOS id", token)
        for name, ids in by_file.items()
        for token in sorted(ids)
        if table.spelling(token) is None
    ]
    if table.prefix_id is not None:
        suspects.append(("The tokenizer starts every prompt with id", table.prefix_id))
    return [
        f"{source} {token}, which is outside the embedding table of {vocab_size} tokens. "
        "Correct it, or copy the config and tokenizer files from the model's own repository."
        for source, token in suspects
        if token >= vocab_size
    ]


def eos_warnings(by_file: dict[str, set[int]], table: TokenTable, vocab_size: int) -> list[str]:
    """Return a message for each oddity of the EOS ids or the vocabulary that still allows a run."""
    warnings = []
    if not by_file:
        warnings.append(
            "No file names an EOS token, so a raw prompt runs until max_tokens, a stop or the end "
            "of the context. Add eos_token_id to generation_config.json."
        )
    elif not set.intersection(*by_file.values()):
        claims = "; ".join(f"{name} has {sorted(ids)}" for name, ids in by_file.items())
        warnings.append(f"The files disagree about EOS ({claims}). All of them end a reply.")

    outside = sorted(token for token in table.ids() if token >= vocab_size)
    if outside:
        warnings.append(
            f"The tokenizer has {len(outside)} ids outside the embedding table of {vocab_size} "
            f"tokens, from {outside[0]} ({table.spelling(outside[0])}). A prompt that holds one is "
            "refused."
        )

    for name, ids in by_file.items():
        for token in sorted(ids):
            if token >= vocab_size:
                warnings.append(
                    f"{name} gives EOS id {token}, but the model has only {vocab_size} tokens and "
                    "can never produce it. Check that the files are of the same model."
                )
            elif table.spelling(token) is None:
                warnings.append(
                    f"{name} gives EOS id {token}, which no tokenizer file defines. It still ends "
                    "a reply. added_tokens.json may be missing."
                )
    return warnings


def _eos_ids(file: JsonObject) -> set[int]:
    value = file.get("eos_token_id", [])
    ids = value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in ids):
        raise file.invalid("eos_token_id", "a token id or a list of them")
    return {token for token in ids if token >= 0}  # some files write -1 for none
