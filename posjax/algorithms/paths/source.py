"""Generates the source of a Python module that runs a `PairAlgorithm` and imports only JAX."""

import math
from collections.abc import Mapping

from posjax.algorithms.symbolic.expressions import Expression, jax_function, linear
from posjax.algorithms.symbolic.writing import function_text, module_text, number_text
from posjax.layers.looped.pairs import OWN
from posjax.protocols.domains import as_written
from posjax.tasks.graphs.problems import PathProblem

_DOCSTRING = (
    "`run(weights)` maps graphs [..., n, n] to an answer for each pair of "
    "vertices. As in SciPy, 0, inf and NaN all mean that there is no edge. A graph that has no "
    "answer gives NaN, as does one with both a 0 and an inf or NaN off its diagonal."
)


def paths_source(
    problem: PathProblem, step: Expression, names: Mapping[tuple[str, str], str]
) -> str:
    """Returns the module's source.

    `names` has a key for each entry of d that the step reads, such as `("i", "k")`. The value is
    that entry's variable name in `step`. The key `("i", "j")` must come first.
    """
    slope, intercept, missing, diagonal = problem.start
    edge = linear((as_written(slope), "weight"), constant=as_written(intercept))
    arguments = {name: f"d_{''.join(pair)}" for pair, name in names.items()}
    reads = ", ".join(map(_read, names))
    run = function_text(
        "run(weights)",
        "weights = jnp.asarray(weights)",
        "weights = weights.astype(jnp.result_type(weights, float))",
        "apart = jnp.broadcast_to(~jnp.eye(weights.shape[-1], dtype=bool), weights.shape)",
        "is_zero, is_infinite = apart & (weights == 0), apart & ~jnp.isfinite(weights)",
        "is_edge = apart & ~is_zero & ~is_infinite",
        f"first = jnp.where(is_edge, edge(jnp.where(is_edge, weights, 0)), {_number(missing)})",
        f"first = jnp.where(apart, first, {_number(diagonal)})",
        "",
        "def through_vertex(k, d):",
        f"    return step(*jnp.broadcast_arrays({reads}))",
        "",
        "d = jax.lax.fori_loop(0, weights.shape[-1], through_vertex, first)",
        "is_wrong = is_zero & is_infinite.any((-2, -1), keepdims=True) | jnp.isnan(first)",
        *_without_an_answer(problem),
        "return jnp.where(is_wrong.any((-2, -1), keepdims=True), jnp.nan, d)",
    )
    definitions = [jax_function("edge", edge, ["weight"]), jax_function("step", step, arguments)]
    return module_text(_DOCSTRING, [*definitions, f"@jax.jit\n{run}"])


def _read(pair: tuple[str, str]) -> str:
    """Returns code for the entry of d that `pair` names, such as d[i, k], for all i and j at once.

    The code's result broadcasts to the shape of d.
    """
    row, column = pair
    if row == column == "k":
        return "d[..., k, k, None, None]"
    if {row, column} == {"i", "j"}:
        return "d" if pair == OWN else "d.mT"
    line = "jnp.diagonal(d, 0, -2, -1)" if row == column else "d[..., k]"
    line = "d[..., k, :]" if row == "k" else line
    return f"{line}[..., None]" if "i" in pair else f"{line}[..., None, :]"


def _without_an_answer(problem: PathProblem) -> list[str]:
    if not problem.applies:
        return []
    low, high = sorted([problem.start.diagonal, problem.start.missing])
    if problem.sums:
        return [
            f"is_wrong |= ~apart & (d != {_number(problem.start.diagonal)})  # An improving cycle."
        ]
    return [f"is_wrong |= (first < {_number(low)}) | (first > {_number(high)})"]


def _number(value: float) -> str:
    return "jnp.nan" if math.isnan(value) else number_text(value)
