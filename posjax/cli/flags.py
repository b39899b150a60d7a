"""Builds absl flags from the dataclasses that declare the settings."""

import dataclasses
import difflib
import sys
from collections.abc import Collection, Sequence
from dataclasses import MISSING
from typing import Any

from absl import flags

from posjax.cli.parsers import PARSERS, several, with_flagfiles_read
from posjax.config.fields import Field, Settings, allowed_values
from posjax.config.run import RunSettings, run_flags
from posjax.errors import InputError, show
from posjax.types import Values


class Flags:
    """One command's flags. They are not registered globally, so commands can reuse names."""

    def __init__(self, description: str | None) -> None:
        self._description = description
        self._values = flags.FlagValues()
        self._required: list[str] = []
        self._help: list[str] = []
        self._config: list[str] = []

    def add(
        self, name: str, kind: object, meaning: str, default: object = None, required: bool = False
    ) -> None:
        """Adds a flag. `kind` is a type in `PARSERS`, or the union of such a type with None."""
        parser = PARSERS[_without_none(kind)]
        flag = flags.Flag(parser, None, name, None, meaning, boolean=kind is bool)
        flag.value = default
        self._values[name] = flag
        if required:
            self._required.append(name)
        self._help.append(f"  --{'[no]' if kind is bool else ''}{name}: {meaning}")

    def add_grid(self, meaning: str) -> None:
        """Adds `--grid=NAME=VALUES`, which may be repeated."""
        self._values["grid"] = flags.MultiFlag(PARSERS[str], None, "grid", None, meaning)
        self._help.append(f"  --grid: {meaning}")

    def grid(self) -> dict[str, list[object]]:
        """Returns the values of each `--grid` setting, parsed as that setting's flag would be."""
        kinds = {field.name: _without_none(field.type) for field in run_flags().values()}
        grid = {}
        for given in self["grid"] or ():
            name, equals, values = (part.strip() for part in given.partition("="))
            if not equals:
                raise InputError(f"--grid={given}: must be NAME=VALUES, like n=4,8")
            if name not in kinds:
                (nearest,) = difflib.get_close_matches(name, kinds, n=1, cutoff=0)
                raise InputError(f"--grid={given}: unknown setting (nearest: {nearest})")
            if name in grid:
                raise InputError(f"--grid={given}: {name} is in an earlier --grid; join them")
            try:
                grid[name] = several(kinds[name], values)
            except ValueError as error:
                raise InputError(f"--grid={given}: {error}") from None
        return grid

    def add_settings(self, owner: type[Settings], only: Collection[str] | None = None) -> None:
        """Adds a flag for each field of a settings class, or only for those named in `only`."""
        for field in dataclasses.fields(owner):
            if only is None or field.name in only:
                self._add_field(field, required=field.default is MISSING)

    def add_config(
        self, only: Collection[str] | None = None, without: Collection[str] = ()
    ) -> None:
        """Adds a flag for each setting that any task, model or recipe has."""
        for field in run_flags().values():
            if field.name not in without and (only is None or field.name in only):
                self._config.append(field.name)
                self._add_field(field)

    def _add_field(self, field: Field, required: bool = False) -> None:
        notes = [field.metadata["help"], allowed_values(field)]
        by_preset = field.name in self._config and field not in dataclasses.fields(RunSettings)
        if field.default not in (MISSING, None, ()):
            default = f"default {show(field.default)}"
            notes.append(f"{default} or the preset's" if by_preset else default)
        self.add(field.name, field.type, "; ".join(filter(None, notes)), required=required)

    def parse(self, arguments: Sequence[str]) -> None:
        if {"-h", "--help"} & set(arguments):
            print(self._description, "", *self._help, sep="\n")
            sys.exit(0)
        try:
            _, *stray = self._values(["posjax", *with_flagfiles_read(arguments)])
        except flags.UnrecognizedFlagError as error:
            (nearest,) = difflib.get_close_matches(error.flagname, self._values, n=1, cutoff=0)
            raise InputError(f"--{error.flagname}: unknown flag (nearest: --{nearest})") from None
        except flags.Error as error:
            raise InputError(str(error).removeprefix("flag ")) from None
        if stray:
            raise InputError(
                f"{stray[0]}: unexpected argument; flags must be --name=value, "
                "with a value that has spaces in quotes"
            )
        for name in self._required:
            if self[name] is None:
                raise InputError(f"--{name} is required: {self._values[name].help}")

    def __getitem__(self, name: str) -> Any:
        return self._values[name].value

    def given(self, owner: type[Settings]) -> Values:
        """Returns the values given on the command line for fields of the settings class `owner`."""
        names = [field.name for field in dataclasses.fields(owner) if field.name in self._values]
        return {name: self[name] for name in names if self._values[name].present}

    def choices(self) -> Values:
        """Returns the flags from `add_config` that were given on the command line."""
        return {name: self[name] for name in self._config if self._values[name].present}


def _without_none(kind: object) -> object:
    return next((plain for plain in (bool, int, float, str) if kind == plain | None), kind)
