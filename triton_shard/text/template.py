"""`--template`: a prompt made from a row's fields."""

from collections.abc import Mapping
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from triton_shard.errors import ErrorCode, RowError, UsageError
from triton_shard.text.chat import to_json

WHOLE_ROW = "row"


def _printed(value: Any) -> Any:
    return to_json(value) if isinstance(value, dict | list | bool) else value


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=_printed
)
_ENVIRONMENT.filters["tojson"] = to_json


class PromptTemplate:
    """Only the template is Jinja. A field's text goes in as it is."""

    def __init__(self, source: str) -> None:
        try:
            tree = _ENVIRONMENT.parse(source)
            self._template = _ENVIRONMENT.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(
                f"--template is not valid Jinja, at its line {error.lineno}: {error.message}. "
                'A field with spaces is {{ its_name }} or {{ row["Its name"] }}.'
            ) from error
        loaded = {name.name for name in tree.find_all(jinja2.nodes.Name) if name.ctx == "load"}
        # A field may share its name with one of Jinja's helpers, such as `range`.
        called = {
            call.node.name for call in tree.find_all(jinja2.nodes.Call) if isinstance(call.node, jinja2.nodes.Name)
        }
        self.variables = sorted(
            jinja2.meta.find_undeclared_variables(tree) | (loaded & set(_ENVIRONMENT.globals)) - called
        )
        if not self.variables:
            raise UsageError(
                "--template uses no field, so every row would get the same prompt. "
                "Write a field as {{ name }}, and a template file as @FILE."
            )
        subscripts = [
            item.arg.value
            for item in tree.find_all(jinja2.nodes.Getitem)
            if getattr(item.node, "name", None) == WHOLE_ROW and isinstance(item.arg, jinja2.nodes.Const)
        ]
        self.fields = [*(name for name in self.variables if name != WHOLE_ROW), *map(str, subscripts)]

    def render(self, values: Mapping[str, Any]) -> str:
        try:
            return self._template.render(values)
        except jinja2.UndefinedError as error:
            raise RowError(ErrorCode.NO_PROMPT, f"the template needs a value that the row lacks: {error}") from error
        except Exception as error:  # A template is the user's program, and may raise anything.
            raise RowError(ErrorCode.INVALID_PROMPT, f"the template failed on this row: {error}") from error
