"""Holds documents to the published schemas."""

import json
from pathlib import Path

from jsonschema import Draft202012Validator
from referencing import Registry, Resource

FOLDER = Path(__file__).parents[2] / "docs" / "schemas"


def closed(schema):
    """The published schemas leave room for later fields. Today's must all be described."""
    if isinstance(schema, list):
        return [closed(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    extra = {"additionalProperties": False} if "properties" in schema else {}
    return {**extra, **{key: closed(part) for key, part in schema.items()}}


def validate(name, document, exact=False):
    schemas = {path.name: json.loads(path.read_text()) for path in FOLDER.glob("*.json")}
    schemas = closed(schemas) if exact else schemas
    registry = Registry().with_resources(
        (file, Resource.from_contents(schema)) for file, schema in schemas.items()
    )
    Draft202012Validator.check_schema(schemas[f"{name}.json"])
    Draft202012Validator(schemas[f"{name}.json"], registry=registry).validate(document)
    return document
