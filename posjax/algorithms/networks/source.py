"""Generates the source of a Python module that runs a `PartnerAlgorithm` and imports only JAX."""

from collections.abc import Sequence

from posjax.algorithms.algorithm import PARTNER, STATE, X
from posjax.algorithms.symbolic.expressions import Expression, jax_function
from posjax.algorithms.symbolic.writing import module_text
from posjax.algorithms.wiring import PLACES, Wiring
from posjax.layers.looped.partner import HALVES

_DOCSTRING = (
    "`run(x)` maps numbers [..., n] to {answers}. `lengths` are those of "
    "a padded batch. At level l the list is cut into blocks of 2^(l + 1), and each node reads one "
    "partner in the other half of its block."
)
_RUN = """
@jax.jit
def run(x, lengths=None):
    x = jnp.asarray(x)
    x = x.astype(jnp.result_type(x, float))
    n, nodes = x.shape[-1], jax.lax.broadcasted_iota(jnp.int32, (x.shape[-1],), 0)
    ends = jnp.asarray(n if lengths is None else lengths)[..., None]

    def exists(indices):
        return jnp.broadcast_to(indices, x.shape) < jnp.broadcast_to(ends, x.shape)

    def exchange(state, top, level, if_0, if_1):
        below = (1 << level) - 1
        place = (~nodes & below) * if_0 | (nodes & below) * if_1
        partners = (nodes & ~below | place) ^ (1 << level)
        partner = state.take(partners, -1, mode="clip")
        is_upper = jnp.broadcast_to(nodes >> level & 1, x.shape) == 1
        following = jnp.where(is_upper, upper(state, partner), lower(state, partner))
        return jnp.where(exists(nodes) & exists(partners) & exists(1 << top), following, state)

    def advance(state, step):
        return jax.lax.cond(1 << step[0] < n, exchange, lambda *_: state, state, *step), None

    levels = 31 if jax.export.is_symbolic_dim(n) else max(n - 1, 1).bit_length()
    steps = jnp.array(schedule(levels), jnp.int32)
    state, _ = jax.lax.scan(advance, first(jnp.where(exists(nodes), x, 0)), steps)
    return {result}
"""
_SCHEDULE = '''
def schedule(levels):
    """Lists each step's outer level, its level, and the partner's place in its half.

    A place says what each lower bit of a node's index becomes, if it is 0 and if it is 1.
    """
    steps = []
    for top in range(levels):
        steps.append((top, top, {0}, {1}))  # The {2}.{inner}
    return steps
'''
_INNER = "\n        steps += [(top, level, {}, {}) for level in reversed(range(top))]  # The {}."
_OF_LAST_NODE = (
    "jnp.take_along_axis(state, jnp.broadcast_to(ends - 1, x[..., :1].shape), -1)[..., 0]"
)


def partner_source(
    wiring: Wiring, start: Expression, steps: Sequence[Expression], per_example: bool
) -> str:
    outer, *inner = ((*place, PLACES[place]) for place in wiring)
    answers = "one answer for each list" if per_example else "an answer for each item"
    halves = zip(HALVES, steps, strict=True)
    definitions = [
        jax_function("first", start, [X]),
        *(jax_function(half, step, [STATE, PARTNER]) for half, step in halves),
        _SCHEDULE.format(*outer, inner=_INNER.format(*inner[0]) if inner else ""),
        _RUN.format(result=_OF_LAST_NODE if per_example else "jnp.where(exists(nodes), state, 0)"),
    ]
    return module_text(_DOCSTRING.format(answers=answers), definitions)
