"""absl flags, made from the dataclasses that declare each setting."""

import dataclasses
import difflib
import sys
from collections.abc import Collection, Sequence
from dataclasses import MISSING
from typing import Any

from absl import flags

from posjax.errors import InputError
from posjax.training.config import Config
from posjax.training.presets import DEFAULTS
from posjax.training.settings import allowed_values, show


class Flags:
    """One command's flags. They are not global, so commands can share names."""

    def __init__(self, description: str | None) -> None:
        self._description = description
        self._values = flags.FlagValues()
        self._expected: dict[str, str] = {}
        self._required: list[str] = []
        self._help: list[str] = []

    def add(
        self, name: str, kind: Any, meaning: str, default: Any = None, required: bool = False
    ) -> None:
        """`kind` is one of `_PARSERS`, or that or None."""
        parser, self._expected[name] = _PARSERS[_without_none(kind)]
        flag = flags.Flag(parser, None, name, None, meaning, boolean=kind is bool)
        flag.value = default
        self._values[name] = flag
        self._required += [name] * required
        self._help.append(f"  --{'[no]' * (kind is bool)}{name}: {meaning}")

    def add_settings(self, owner: Any, only: Collection[str] | None = None) -> None:
        """A flag for each field of a dataclass of `setting`s."""
        for field in dataclasses.fields(owner):
            if field.name == "dataset_checksum" or (only is not None and field.name not in only):
                continue
            default = DEFAULTS.get(field.name, MISSING) if owner is Config else field.default
            notes = [field.metadata["help"], allowed_values(field)]
            if default is MISSING and owner is Config:
                notes.append("the preset sets the default")
            elif default not in (MISSING, None, ()):
                notes.append(f"default {show(default)}")
            required = default is MISSING and owner is not Config
            self.add(field.name, field.type, "; ".join(filter(None, notes)), required=required)

    def parse(self, arguments: Sequence[str]) -> None:
        if {"-h", "--help"} & set(arguments):
            print(self._description, "", *self._help, sep="\n")
            sys.exit(0)
        try:
            _, *stray = self._values(["posjax", *arguments])
        except flags.UnrecognizedFlagError as error:
            (nearest,) = difflib.get_close_matches(error.flagname, self._expected, n=1, cutoff=0)
            raise InputError(f"--{error.flagname}: unknown flag (nearest: --{nearest})") from None
        except flags.Error as error:
            raise InputError(self._explain(str(error))) from None
        if stray:
            raise InputError(f"{stray[0]}: unexpected argument; flags must be --name=value")
        for name in self._required:
            if self[name] is None:
                raise InputError(f"--{name} is required: {self._values[name].help}")

    def __getitem__(self, name: str) -> Any:
        return self._values[name].value

    def given(self, owner: Any) -> dict[str, Any]:
        """The fields of this dataclass that the command line set."""
        names = [field.name for field in dataclasses.fields(owner) if field.name in self._values]
        return {name: self[name] for name in names if self._values[name].present}

    def _explain(self, message: str) -> str:
        """Replaces Python's words for a value that does not parse."""
        for name, expected in self._expected.items():
            if message.startswith(f"flag --{name}="):
                return f"{message.removeprefix('flag ').partition(': ')[0]}: must be {expected}"
        return message


def _list_parser(item: type) -> flags.ArgumentParser[tuple[Any, ...]]:
    class Parser(flags.ArgumentParser[tuple[Any, ...]]):
        def parse(self, argument: str) -> tuple[Any, ...]:
            items = argument.strip().removeprefix("[").removesuffix("]")
            return tuple(item(part.strip()) for part in items.split(",")) if items else ()

    return Parser()


_PARSERS: dict[Any, tuple[Any, str]] = {
    bool: (flags.BooleanParser(), "true or false"),
    int: (flags.IntegerParser(), "a whole number"),
    float: (flags.FloatParser(), "a number"),
    str: (flags.ArgumentParser(), "text"),
    tuple[float, ...]: (_list_parser(float), "numbers with commas between, like 3,1,2"),
    tuple[str, ...]: (_list_parser(str), "names with commas between"),
    tuple[int, ...]: (_list_parser(int), "whole numbers with commas between, like 16,1000"),
}


def _without_none(kind: Any) -> Any:
    return next((plain for plain in (int, float, str) if kind == plain | None), kind)
