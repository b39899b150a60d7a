"""A script that runs generated modules in a process that cannot import posjax.

Each line of standard input is a JSON object with a module's `source` and some input `lists`. For
each line the script prints a JSON object. The printed object holds either the `answers` of each
implementation that the module has, sequential or parallel, or a `fault` that says what went wrong.
"""

import functools
import json
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

_ACCELERATORS = ("tpu", "cuda")


def _forms(module: dict[str, Any]) -> dict[str, Callable[[Any], Any]]:
    if "in_sequence" not in module:
        return {"only": module["run"]}
    forms = {"sequential": False} | ({"parallel": True} if "in_parallel" in module else {})
    return {name: functools.partial(module["run"], parallel=flag) for name, flag in forms.items()}


def _report(source: str, lists: list[Any]) -> dict[str, Any]:
    exec(source, module := dict[str, Any]())
    x, answers = np.array(lists), {}
    for name, form in _forms(module).items():
        traced = jax.jit(form).trace(x)
        programs = [traced.lower(lowering_platforms=(each,)).as_text() for each in _ACCELERATORS]
        if name == "parallel" and any("stablehlo.while" in program for program in programs):
            return {"fault": "its parallel form has a loop"}
        answers[name] = traced.lower().compile()(x).tolist()
    return {"answers": answers}


if __name__ == "__main__":
    sys.modules["posjax"] = None  # type: ignore[assignment]  # Importing it now raises.
    for line in sys.stdin:
        try:
            report = _report(**json.loads(line))
        # Report any error as this module's fault, and go on to the others.
        except Exception as error:
            report = {"fault": f"{type(error).__name__}: {error}".splitlines()[0]}
        print(json.dumps(report), flush=True)
