"""Flatten types and JSON values to one line per key, with no Python class name or docstring."""

import json
from dataclasses import fields
from functools import cache
from typing import get_type_hints

from pydantic import TypeAdapter

from edge.core.events import Event
from flawd import ScanSummary

CONSTRAINTS = {
    "minimum": ">=",
    "exclusiveMinimum": ">",
    "maximum": "<=",
    "exclusiveMaximum": "<",
    "minLength": "length>=",
    "maxLength": "length<=",
    "minItems": "count>=",
    "maxItems": "count<=",
    "pattern": "pattern=",
    "format": "format=",
}
# The keys of these JSON objects are data: probe names, rail numbers, event kinds, output names.
DATA_MAPPINGS = frozenset({"counts", "proofs_m", "probe_faults", "picture_ms", "found_from"})
# The keys of these objects are data too, but their values have fixed keys.
OBJECT_MAPPINGS = frozenset({"outputs", "classes", "graphs"})


def describe_type(annotation, path="", *, mode="validation", ordered=False):
    """Return `key.path: type = default` lines, in field order if `ordered` and else sorted."""
    schema = TypeAdapter(annotation).json_schema(mode=mode)

    def format_node(node, path, lines):
        if "$ref" in node:
            node = schema["$defs"][node["$ref"].rpartition("/")[2]] | node
        if members := node.get("anyOf") or node.get("oneOf"):
            tags = {
                ref: tag for tag, ref in node.get("discriminator", {}).get("mapping", {}).items()
            }
            return " | ".join(
                format_node(member, f"{path}<{tags[member['$ref']]}>" if tags else path, lines)
                for member in members
            )
        if "enum" in node or "const" in node:
            return " | ".join(map(json.dumps, node.get("enum") or [node["const"]]))
        if "properties" in node:
            for key, child in node["properties"].items():
                lines += format_field(child, f"{path}.{key}", key in node.get("required", ()))
            return "object"
        if "prefixItems" in node:
            return f"[{', '.join(format_node(x, f'{path}[]', lines) for x in node['prefixItems'])}]"
        name = node.get("type", "any")
        if "items" in node:
            name = f"list of ({format_node(node['items'], f'{path}[]', lines)})"
        elif isinstance(values := node.get("additionalProperties"), dict):
            name = f"map of ({format_node(values, f'{path}.*', lines)})"
        limits = (f"{symbol}{node[key]}" for key, symbol in CONSTRAINTS.items() if key in node)
        return " ".join([name, *limits])

    def format_field(node, path, required):
        children = []
        line = f"{path.lstrip('.')}: {format_node(node, path, children)}"
        if "default" in node and not children:
            line += f" = {json.dumps(node['default'])}"
        return [line + (", required" if required else ""), *children]

    lines = format_field(schema, path, required=False)[0 if path else 1 :]
    return lines if ordered else sorted(lines)


def list_event_classes(base=Event):
    """Return each subclass of `base` that has an event kind."""
    # ScanSummary is defined outside the events module, so it is a subclass only once imported.
    classes = {base} if hasattr(base, "kind") else {ScanSummary}
    return classes.union(*map(list_event_classes, base.__subclasses__()))


def get_event_field_names(event_class):
    """Map each JSON key to its field by serialising an event whose values are the field names."""
    body = event_class(**{field.name: field.name for field in fields(event_class)}).to_dict()
    return {key: name for key, name in body.items() if key != "event"}


def describe_event(event_class):
    annotations = get_type_hints(event_class)
    return sorted(
        line
        for key, name in get_event_field_names(event_class).items()
        for line in describe_type(annotations[name], key)
    )


@cache
def get_event_keys(kind):
    classes = [event_class for event_class in list_event_classes() if event_class.kind == kind]
    return {"event"}.union(*map(get_event_field_names, classes)) if classes else set()


def list_key_paths(value, path=""):
    """Return the path of each key in a JSON value, at every depth.

    An event's own keys are omitted: events.txt lists them, and which events and optional keys are
    present depends on the detector.
    """
    if isinstance(value, list):
        return set().union(*(list_key_paths(item, f"{path}[]") for item in value))
    if not isinstance(value, dict):
        return set()
    name = path.rpartition(".")[2]
    if name in DATA_MAPPINGS:
        return set()
    paths = set()
    for key in value.keys() - get_event_keys(value.get("event")):
        child_path = f"{path}.{'*' if name in OBJECT_MAPPINGS else key}".lstrip(".")
        paths |= {child_path, *list_key_paths(value[key], child_path)}
    return paths
