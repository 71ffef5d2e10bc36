"""One row of a batch's input, and the names of the fields that make its request."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from exlkit.cli.option_values import VALUE_TYPES, folded

_REQUEST_FIELDS = ("prompt", "messages", "system", "image", "images", *VALUE_TYPES)
FIELDS_BY_FOLDED_NAME = {folded(name): name for name in _REQUEST_FIELDS}


@dataclass(frozen=True, slots=True)
class Row:
    line: int  # the number of the line on which it starts
    fields: dict[str, Any] = field(default_factory=dict)  # under the user's own names
    error: str | None = None  # why it could not be read
    delimiter: str | None = None  # set for a table's row, in which every value is text

    @property
    def digest(self) -> str:
        """A hash of what the row says, which does not depend on the file's encoding.

        Stored outputs are matched to their input by it, so its recipe must never change.
        """
        fields = {name.strip().lower(): value for name, value in self.fields.items()}
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def other_fields(self) -> dict[str, Any]:
        """The fields that are no part of the request, such as an id."""
        return {name: value for name, value in self.fields.items() if request_field(name) is None}


def request_field(name: str) -> str | None:
    """Return the part of a request that a heading or a key names, however it is spelt, or None."""
    return FIELDS_BY_FOLDED_NAME.get(folded(name))


def repeated_name(names: list[str]) -> str | None:
    """Return the first name that repeats an earlier one, or is another spelling of its option."""
    seen = set()
    for name in names:
        meaning = request_field(name) or name
        if meaning in seen:
            return meaning
        seen.add(meaning)
    return None
