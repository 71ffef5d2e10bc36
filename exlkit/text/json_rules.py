"""How constrained JSON is spaced, for schemas and for forced tool calls alike."""

# At most one space after a comma or a colon, and none elsewhere: a model can spin on whitespace.
# Nothing in a schema may loosen these, or have an unsupported keyword ignored.
JSON_RULES = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "lenient": False,
    "coerce_one_of": False,
}
