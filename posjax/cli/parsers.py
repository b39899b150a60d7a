"""Parsers for flag values and flag files.

They are lenient about notation. For example, a list of numbers may be `3,1,2` or `[3 1 2]`.
"""

import functools
import os
import pathlib
import re
import typing
from collections.abc import Callable, Iterable, Iterator

from absl import flags

from posjax.errors import InputError, warn

# Unicode minus signs and dashes, as in text copied from a paper, are read as hyphens.
_AS_HYPHEN = dict.fromkeys(map(ord, "\u2010\u2011\u2012\u2013\u2212\ufe63\uff0d"), "-")
_FLAGFILE = re.compile(r"--?flagfile(?:=(?P<path>.*))?")


class _Parser(flags.ArgumentParser[object]):
    """A flag parser whose error says what was expected, instead of Python's own message."""

    def __init__(self, read: Callable[[str], object], expected: str) -> None:
        self._read, self._expected = read, expected

    def parse(self, argument: str) -> object:
        try:
            return self._read(argument)
        except InputError as error:
            raise ValueError(f"{error}; must be {self._expected}") from None
        except ValueError:
            raise ValueError(f"must be {self._expected}") from None


def _number(text: str) -> float:
    return float(text.translate(_AS_HYPHEN))


def _whole_number(text: str) -> int:
    return flags.IntegerParser().convert(text.translate(_AS_HYPHEN))


def _name(text: str) -> str:
    if not (name := text.strip("'\"")):
        raise ValueError("it is empty")
    return name


def _items(read: Callable[[str], object], text: str) -> tuple[object, ...]:
    """Parses a list, with or without brackets.

    Numbers may be separated by commas, spaces or semicolons. If the text has any comma, only commas
    separate them. This refuses `1,5 2,5`, in which the commas might be decimal commas.
    """
    inner = re.sub(r"^[\[({]|[\])}]$", "", text.strip()).strip().removesuffix(",").removesuffix(";")
    separator = "," if "," in inner or read is _name else r"\s*;\s*|[ \t\r\n]+"
    items = []
    for place, item in enumerate(re.split(separator, inner.strip()) if inner else (), start=1):
        try:
            items.append(read(item.strip()))
        except ValueError:
            raise InputError(f"cannot read item {place}, {item.strip()!r}") from None
    return tuple(items)


def _list_parser(read: Callable[[str], object], expected: str) -> _Parser:
    return _Parser(functools.partial(_items, read), expected)


PARSERS: dict[object, _Parser] = {
    bool: _Parser(flags.BooleanParser().parse, "true or false"),
    int: _Parser(_whole_number, "a whole number"),
    float: _Parser(_number, "a number"),
    str: _Parser(str, "text"),
    tuple[float, ...]: _list_parser(_number, "numbers with commas between, like 3,1,2"),
    tuple[str, ...]: _list_parser(_name, "names with commas between"),
    tuple[int, ...]: _list_parser(_whole_number, "whole numbers with commas between, like 16,1000"),
}


def several(kind: object, text: str) -> list[object]:
    """Parses comma-separated values of the type `kind`, as in the argument of `--grid`.

    If that type is itself a list, each value must be in brackets, as in "[1,2],[1,3]".
    """
    if typing.get_origin(kind) is not tuple:
        text = re.sub(r"^[\[({](.*)[\])}]$", r"\1", text)
    elif "," in text and not re.search(r"[\[(]", text):
        raise ValueError("this setting is itself a list, so put each in brackets, like [1,2],[1,3]")
    values = []
    for item in re.split(r",(?![^\[(]*[\])])", text.removesuffix(",")):
        try:
            values.append(PARSERS[kind].parse(_name(item.strip())))
        except ValueError as error:
            raise ValueError(f"cannot read {item.strip()!r}: {error}") from None
    return values


def with_flagfiles_read(arguments: Iterable[str], within: tuple[str, ...] = ()) -> Iterator[str]:
    """Replaces each `--flagfile` argument with the flags in its file, as absl does.

    Unlike absl, it always reads the file as UTF-8, and drops any byte-order mark. `within` lists
    the flag files that are being expanded, so that a file which includes itself is detected.
    """
    remaining = iter(arguments)
    for argument in remaining:
        if not (directive := _FLAGFILE.fullmatch(argument)):
            yield argument
            continue
        path = next(remaining, None) if directive["path"] is None else directive["path"].strip()
        if path is None:
            raise InputError("--flagfile: must be given a file")
        if path in within:
            warn(f"--flagfile={path} includes itself, and is read only once")
        elif path:
            yield from with_flagfiles_read(_flags_in(path), (*within, path))


def _flags_in(path: str) -> list[str]:
    not_utf8 = f"--flagfile={path}: must be saved as UTF-8, not as UTF-16 or another encoding"
    try:
        text = pathlib.Path(os.path.expanduser(path)).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"--flagfile={path}: cannot be read ({error.strerror})") from None
    except UnicodeDecodeError:
        raise InputError(not_utf8) from None
    if "\0" in text:
        raise InputError(not_utf8)
    lines = map(str.strip, text.splitlines())
    return [line for line in lines if line and not line.startswith(("#", "//"))]
