"""The `attention` setting, which names the attention layer inside a model's blocks."""

import ast
import dataclasses
from collections.abc import Mapping

from posjax.config.fields import Settings, setting
from posjax.errors import InputError, named

BUILT_IN_ATTENTION = ("positional", "standard", "rope", "hybrid")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionChoice(Settings):
    attention: str | None = setting(
        "replaces only the model's attention layer: module:name or module:name(field=value) for "
        f"your own, or one of {', '.join(BUILT_IN_ATTENTION)}",
        None,
    )


def join_name(target: str, fields: Mapping[str, str]) -> str:
    """Returns `module:name(field=value, ...)`. Each value is given as Python source text."""
    arguments = ", ".join(f"{name}={value}" for name, value in sorted(fields.items()))
    return f"{target}({arguments})" if fields else target


def split_name(text: str) -> tuple[str, dict[str, str]]:
    """Splits `module:name(field=value, ...)` into `module:name` and a dict of the fields.

    This is the inverse of `join_name`. The text is only parsed: nothing is imported or evaluated.
    """
    target, bracket, arguments = text.partition("(")
    if not bracket:
        return target, {}
    try:
        call = ast.parse(f"layer({arguments}", mode="eval").body
    except (SyntaxError, ValueError):
        call = None
    is_plain_call = isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and not call.args
    keywords = call.keywords if isinstance(call, ast.Call) else []
    if not is_plain_call or not all(keyword.arg for keyword in keywords):
        raise InputError(
            f"{named('attention', text)}: must be module:name, or module:name(field=value, ...)"
        )
    return target.strip(), {str(keyword.arg): ast.unparse(keyword.value) for keyword in keywords}
