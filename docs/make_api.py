"""Writes docs/api.md from the docstrings of the public names: `python docs/make_api.py`."""

import inspect
import pathlib
import types
from collections.abc import Iterator

import flax.linen as nn
import griffe
from flax import nnx

import posjax
import posjax.sklearn

PAGE = pathlib.Path(__file__).with_name("api.md")
FIRST = ("fit", "Task", "Predictor", "load", "scale_equivariant")
# Classes that users never construct directly, and the methods of each to document.
MADE_BY_POSJAX = {
    "Task": ("from_function", "from_arrays"),
    "Predictor": ("__call__", "attention", "save", "plot", "export"),
}
HEAD = """# API

This page is made from the docstrings by `python docs/make_api.py`. Every name that is not here is
private. The examples run after `import jax, jax.numpy as jnp, numpy as np` and
`from posjax import *`, or the same from the module that holds the name."""


def public_objects(module: types.ModuleType = posjax) -> Iterator[tuple[str, object]]:
    """Yields each public function, class and method, with its full name."""
    members = {name: getattr(module, name) for name in module.__all__ if name[0] != "_"}
    inner = [member for member in members.values() if inspect.ismodule(member)]
    inner += [posjax.sklearn] if module is posjax else []  # It is optional, so not in `__all__`.
    for name in sorted(members, key=lambda name: [*FIRST, name].index(name)):
        member = members[name]
        if member in inner:
            continue
        yield f"{module.__name__}.{name}", member
        written_here = {} if not inspect.isclass(member) else vars(member)
        with_examples = [
            k for k, v in written_here.items() if callable(v) and ">>>" in (v.__doc__ or "")
        ]
        for method in MADE_BY_POSJAX.get(name, with_examples):
            yield f"{module.__name__}.{name}.{method}", getattr(member, method)
    for child in inner:
        yield from public_objects(child)


def parameters(name: str, member: object) -> list[inspect.Parameter]:
    """Returns the parameters that a user passes, without Linen's `parent` and `name`."""
    if name.rpartition(".")[2] in MADE_BY_POSJAX or not callable(member):
        return []
    hidden = ("self", "parent", "name") if inspect.isclass(member) else ("self",)
    function = member.__init__ if inspect.isclass(member) else member
    return [p for p in inspect.signature(function).parameters.values() if p.name not in hidden]


def sections(member: object) -> list[griffe.DocstringSection]:
    text = (inspect.getdoc(member) or "").replace("Example:", "Examples:")
    return griffe.Docstring(text).parse("google", warnings=False)


def signature(name: str, member: object) -> str:
    """Formats a signature without annotations. A default class or function is shown by its name."""
    plain = [
        p.replace(annotation=p.empty, default=getattr(p.default, "__name__", p.default))
        if p.default is not p.empty
        else p.replace(annotation=p.empty)
        for p in parameters(name, member)
    ]
    return f"`{name.removesuffix('.__call__').rpartition('.')[2]}{inspect.Signature(plain)}`"


def entry(name: str, member: object) -> str:
    is_method = inspect.isfunction(member) and "." in member.__qualname__
    parts = [f"{'###' if is_method else '##'} `{name}`"]
    if parameters(name, member):
        parts.append(signature(name, member))
    parts += described(member)
    if inspect.isclass(member) and issubclass(member, nn.Module | nnx.Module):
        parts += [
            f"It is called as {signature('module', member.__call__)}.",
            *described(member.__call__),
        ]
    return "\n\n".join(parts)


def described(member: object) -> list[str]:
    parts = []
    for section in sections(member):
        if section.kind.value == "text":
            parts.append(section.value)
        elif section.kind.value == "examples":
            parts += [f"```pycon\n{text}\n```" for _, text in section.value]
        elif section.kind.value in ("parameters", "attributes"):
            rows = [
                f"| `{item.name}` | {' '.join(item.description.split()).replace('|', '&#124;')} |"
                for item in section.value
            ]
            label = "argument" if section.kind.value == "parameters" else "attribute"
            parts.append("\n".join([f"| {label} | meaning |", "|---|---|", *rows]))
        else:
            words = " ".join(" ".join(item.description.split()) for item in section.value)
            parts.append(f"{section.kind.value.capitalize()}: {words}")
    return parts


def page() -> str:
    return "\n\n".join([HEAD, *(entry(*item) for item in public_objects())]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
