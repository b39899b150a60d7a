"""Writes the tables of docs/flags.md from the settings: `python docs/make_flags.py`."""

import dataclasses
import pathlib
import re
from collections.abc import Iterable, Sequence

from posjax.config.fields import allowed_values
from posjax.config.process import Cluster, Options
from posjax.config.run import run_flags
from posjax.errors import show
from posjax.training.preparation.resolve import Request
from posjax.types import Values

PAGE = pathlib.Path(__file__).with_name("flags.md")
# The columns of each table of presets, as the choices of a run.
PRESETS: list[list[Values]] = [
    [{"task": "cummin", "preset": preset} for preset in ("quick", "fast", "paper")],
    [
        {"task": "sort", "model": "looped"},
        {"task": "parity", "model": "looped"},
    ],
    [{"task": "shortest_paths", "model": model} for model in ("looped", "standard")],
    [{"task": task, "preset": p} for task in ("khop", "mixed_min") for p in ("fast", "paper")],
    [{"task": "mixed_min", "model": "gpt2", "preset": preset} for preset in ("fast", "paper")],
]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def shown(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "none" if value in (None, ()) else show(value)


def preset_table(runs: list[Values]) -> str:
    columns = [Request.of(choices, Options()).resolve().values for choices in runs]
    header = [f"`{' '.join(f'--{k}={v}' for k, v in choices.items())}`" for choices in runs]
    rows = [
        [f"`--{name}`", *(shown(column[name]) if name in column else "" for column in columns)]
        for name in run_flags()
        if name not in runs[-1] and any(column.get(name) for column in columns)
    ]
    return table(["flag", *header], rows)


def page() -> str:
    of_the_process = (*dataclasses.fields(Options), *dataclasses.fields(Cluster))
    tables = {
        "settings": table(
            ["flag", "meaning", "values"],
            (
                [f"`--{name}`", field.metadata["help"], allowed_values(field) or ""]
                for name, field in run_flags().items()
            ),
        ),
        "presets": "\n\n".join(map(preset_table, PRESETS)),
        "options": table(
            ["flag", "meaning", "default"],
            ([f"`--{f.name}`", f.metadata["help"], shown(f.default)] for f in of_the_process),
        ),
    }
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n{tables[found[1]]}\n<!-- end -->",
        PAGE.read_text("utf-8"),
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
