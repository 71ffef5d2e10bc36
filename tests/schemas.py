"""Ten schemas of different kinds. Their strings and lists are bounded, so that noise ends too."""

TEXT = {"type": "string", "maxLength": 12}
SMALL = {"type": "integer", "minimum": -5, "maximum": 120}


def record(required=None, **properties):
    listed = {"properties": properties, "required": required or list(properties)}
    return {"type": "object", **listed, "additionalProperties": False}


SCHEMAS = [
    record(name=TEXT, age=SMALL),
    record(["id"], id=SMALL, nickname=TEXT, active={"type": "boolean"}),
    {"type": "array", "items": {"enum": ["red", "grün", "青"]}, "minItems": 1, "maxItems": 3},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    SMALL,
    {"enum": ["yes", None, 3, [1]]},
    {"anyOf": [record(kind={"const": "dot"}), record(kind={"const": "line"}, length=SMALL)]},
    {"$defs": {"point": record(x=SMALL, y=SMALL)}, **record(start={"$ref": "#/$defs/point"})},
    {"type": "array", "prefixItems": [TEXT, {"type": ["boolean", "null"]}], "items": False},
    record(
        day={"type": "string", "format": "date"},
        tags={"type": "array", "items": TEXT, "maxItems": 2},
    ),
]
