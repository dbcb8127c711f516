"""`python -m triton_shard.predictor.schema` writes the file that `cog build` would, for an image built without it.

Cog's server checks inputs against that file, and streams only if it says so.
"""

import inspect
import json
import typing
from pathlib import Path
from typing import Any

from triton_shard.predict import Runner

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
_KEYWORDS = {"description": "description", "ge": "minimum", "le": "maximum", "min_length": "minLength"}


def openapi_schema() -> dict[str, Any]:
    properties = {}
    for order, parameter in enumerate(list(inspect.signature(Runner.run).parameters.values())[1:]):
        kind, *none = typing.get_args(parameter.annotation) or [parameter.annotation]
        given = {word: getattr(parameter.default, name) for name, word in (_KEYWORDS | {"default": "default"}).items()}
        described = {"type": _TYPES[kind], "x-order": order, "nullable": bool(none) or None, **given}
        properties[parameter.name] = {word: value for word, value in described.items() if value is not None}
    required = [name for name, each in properties.items() if "default" not in each and "nullable" not in each]
    schemas = {
        "Input": {"type": "object", "properties": properties, "required": required},
        "Output": {
            "type": "array",
            "items": {"type": "string"},
            "x-cog-array-type": "iterator",
            "x-cog-array-display": "concatenate",
        },
    }
    return {
        "openapi": "3.0.2",
        "info": {"title": "triton-shard", "version": "1"},
        "paths": {"/predictions": {"post": {"x-cog-streaming": True, "responses": {"200": {"description": "Done"}}}}},
        "components": {"schemas": schemas},
    }


if __name__ == "__main__":
    Path(".cog").mkdir(exist_ok=True)
    Path(".cog/openapi_schema.json").write_text(json.dumps(openapi_schema(), indent=2))
