"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from typing import Any

from exlkit.chat.messages import Json
from exlkit.text.json_rules import JSON_RULES
from exlkit.text.table import TokenTable

_OUTLINE_DEPTH = 8


def literal(text: str) -> str:
    """Return an expression that matches exactly this text."""
    return json.dumps(text, ensure_ascii=False)


class LarkWriter:
    """Collects the rules of one grammar. Its methods return expressions to use in other rules.

    With `outlines_only`, a schema that is not strict is cut down to its names and types. That is
    for a second attempt, after llguidance has refused a pattern or a reference.
    """

    def __init__(self, table: TokenTable, *, outlines_only: bool = False) -> None:
        self._table = table
        self._outlines_only = outlines_only
        self._names: dict[str, str] = {}  # of the rules, by their definitions

    def grammar(self, start: str) -> str:
        """Return the whole grammar, given the expression that a reply must match."""
        rules = [name + definition for definition, name in self._names.items()]
        return "\n".join([f"start: {start}", *rules])

    def rule(self, expression: str, *, is_lazy: bool = False) -> str:
        """Name an expression. A lazy one is a regular expression that ends at its first match."""
        definition = f"[lazy]: {expression}" if is_lazy else f": {expression}"
        return self._names.setdefault(definition, f"rule{len(self._names)}")

    def tag(self, spelling: str) -> str:
        """Match a tag such as `[TOOL_CALLS]`: by its id if it is a special token, or as text."""
        if self._is_special(spelling):
            return f"<[{self._table.id_of(spelling)}]>"
        return literal(spelling)

    def text_through(self, closing: str, opening: str = "") -> str:
        """Match the opening tag if one is given, and any text up to the end of the closing tag."""
        before = ""
        pattern = "(?s:.*)"
        if opening in self._table.added:
            # As text, the tag would also be forced on a model that only wanted to write "<".
            before = f"<[{self._table.id_of(opening)}]>"
        else:
            pattern = _escaped(opening) + pattern
        if self._is_special(closing):
            return f"{before} /{pattern}/ {self.tag(closing)}"
        return f"{before} {self.rule(f'/{pattern}{_escaped(closing)}/', is_lazy=True)}"

    def json_value(self, schema: Json, *, is_strict: bool) -> str:
        """Match JSON in a schema. Each schema is compiled alone, so its $ref keeps its meaning.

        Unless it is strict, keywords that cannot be enforced, such as uniqueItems, are ignored.
        """
        if self._outlines_only and not is_strict:
            schema = _outline(schema, _OUTLINE_DEPTH)
        rules = JSON_RULES | {"lenient": not is_strict}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': rules})}")

    def _is_special(self, spelling: str) -> bool:
        return self._table.id_of(spelling) in self._table.special_ids


def _escaped(text: str) -> str:
    return re.escape(text).replace("/", r"\/")


def _outline(schema: Any, depth: int) -> Json:
    """Return a schema with only its types, listed values, properties and items."""
    if not isinstance(schema, dict) or depth == 0:
        return {}
    outline = {key: schema[key] for key in ("type", "enum") if key in schema}
    if "items" in schema:
        outline["items"] = _outline(schema["items"], depth - 1)
    if isinstance(properties := schema.get("properties"), dict):
        outline["properties"] = {key: _outline(properties[key], depth - 1) for key in properties}
        outline["additionalProperties"] = schema.get("additionalProperties") is not False
    if isinstance(schema.get("required"), list):
        outline["required"] = schema["required"]
    return outline
