"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable

from exlkit.chat.messages import Json
from exlkit.text.json_rules import for_llguidance
from exlkit.text.table import TokenTable


def literal(text: str) -> str:
    """Return an expression that matches exactly this text."""
    return json.dumps(text, ensure_ascii=False)


class LarkWriter:
    """Collects the rules of one grammar. Its methods return expressions to use in other rules.

    `simplify` is applied to each schema that is not strict. It is for a further attempt, after
    llguidance has refused a pattern or a reference.
    """

    def __init__(self, table: TokenTable, simplify: Callable[[Json], Json] | None = None) -> None:
        self._table = table
        self._simplify = simplify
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
        """Match JSON in a schema. Each schema is compiled alone, so its $ref keeps its meaning."""
        if self._simplify is not None and not is_strict:
            schema = self._simplify(schema)
        return self.rule(f"%json {json.dumps(for_llguidance(schema, is_strict=is_strict))}")

    def _is_special(self, spelling: str) -> bool:
        return self._table.id_of(spelling) in self._table.special_ids


def _escaped(text: str) -> str:
    return re.escape(text).replace("/", r"\/")
