"""Protocols for the five built-in list tasks and for list ranking, compiled to exact networks.

The protocols of the list tasks use no constants and no `if_positive`, so they need no bound on
their inputs and are correct at any scale. All machines do the same arithmetic, and differ only in
what they are sent. A machine with nothing to do in a round is sent a value that leaves its state
unchanged: 0 for a sum, or its own value for a minimum or a maximum.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from posjax.errors import InputError, named
from posjax.layers.looped.wiring import count_levels
from posjax.limits import check_count
from posjax.models.base import Footprint
from posjax.models.transformer import ListModel, ListTransformer
from posjax.predictor import Predictor
from posjax.protocols.networks import sorting_stages
from posjax.protocols.protocol import Pairs, Protocol, precise_lists
from posjax.protocols.routing import self_route
from posjax.protocols.words import Word, if_positive, maximum, minimum
from posjax.storage.saved import Origin
from posjax.tasks.lists.task import LIST_TASKS, ListTask
from posjax.tasks.numbers import is_traced
from posjax.tasks.registry import canonical_name
from posjax.tasks.specs import ArraySpec, Query, as_rows
from posjax.theory.compiler.execution import CheckedModel, hardened, network_of
from posjax.theory.compiler.predictor import PROTOCOL_KIND, CompiledProtocol
from posjax.theory.compiler.weights import DEFAULT_ERROR, compile_protocol
from posjax.types import Array, Params

EXACT_KIND = "compiled"
# The lengths are limited because the attention logits take layers x heads x n^2 numbers, and
# cummedian has n layers.
LONGEST_LIST, LONGEST_RANKED_LIST = 128, 512


def exact_model(task: str, n: int, error: float = DEFAULT_ERROR) -> Predictor:
    """Returns a predictor for one of the five list tasks, with compiled instead of trained weights.

    Each call is checked against the task's true outputs. An output that cannot be computed
    accurately raises ValueError, or is NaN under `jit`, `grad` or `vmap`. Outputs are float32, or
    float64 if JAX has that enabled.

    Args:
        task: cumsum, cummin, cummedian, sort or maxsubarray.
        n: the length of its lists, up to 128.
        error: the most that soft attention may change an output, as a multiple of the list's
            largest magnitude. At or below the default, the softmax saturates and adds no error.

    Example:
        >>> exact_model("sort", 3)([1e9, 1, 2]).tolist()
        [1.0, 2.0, 1000000000.0]
    """
    try:
        name = task if ":" in task else canonical_name(task)
    except InputError:
        name = task
    if name not in _ALGORITHMS:
        raise InputError(
            f"{named('task', task)}: has no exact model; must be one of {', '.join(_ALGORITHMS)}"
        )
    protocol = Protocol(check_count("n", n, LONGEST_LIST))
    protocol.output(_ALGORITHMS[name](protocol, protocol.input("values")))
    params = {"network": compile_protocol(protocol, error).variables["params"]}
    config = {"kind": EXACT_KIND, "task": name, "n": protocol.machines, "error": float(error)}
    return _exact_predictor(params, Origin(config, []))


def _exact_predictor(params: Params, origin: Origin) -> Predictor:
    network, config = network_of(params["network"]), origin.config
    model = _ExactModel(
        ListModel(network, config["n"]),
        _PreciseLists(config["n"], pad_with_max=True),
        Footprint.of(config["n"] + 1, network.features),
        config["error"] if config["error"] > DEFAULT_ERROR else 0.0,
        LIST_TASKS[config["task"]],
    )
    return Predictor(model, params, origin)


# For each `kind` in a stored config, the function that wraps compiled weights in a predictor.
COMPILED_KINDS: dict[str, Callable[[Params, Origin], Predictor]] = {
    EXACT_KIND: _exact_predictor,
    PROTOCOL_KIND: CompiledProtocol,
}


class _PreciseLists(ArraySpec):
    def read(self, given: Array, lengths: Array = None) -> Query:
        lists = precise_lists(given)
        return as_rows(lists, lists.ndim - 1)


@dataclasses.dataclass(frozen=True, eq=False)
class _ExactModel(CheckedModel, ListTransformer):
    task: ListTask

    def encode(self, inputs: Array) -> Array:
        lists, _ = self.filled(inputs, None)
        return lists.__array_namespace__().pad(lists, ((0, 0), (0, 1)))[..., None]

    def expected(self, inputs: Array) -> Array:
        return (_IN_JAX[str(self.task.name)] if is_traced(inputs) else self.task.function)(inputs)

    def kernels(self, params: Params) -> Params:
        # A stored model's softmax may give exactly 0 and 1 in float32 but not in float64. There,
        # the tiny weights on the wrong nodes would let huge values leak to other nodes. So scale up
        # the logits until the attention is hard.
        kernels = super().kernels(params["network"])
        is_float64 = kernels["decoder"]["kernel"].dtype == np.float64
        return hardened(kernels) if is_float64 and not self.error else kernels


def list_ranking(n: int) -> CompiledProtocol:
    """Returns a network that gives each node of a linked list its distance from the end.

    Its input is each node's successor, or -1 at an end. Several lists may share the n nodes.
    The network refuses an input in which two nodes have the same successor, or which has a cycle.

    Args:
        n: the number of nodes, up to 512.

    Example:
        >>> list_ranking(2)([1, -1]).tolist()
        [1.0, 0.0]
    """
    protocol = Protocol(check_count("n", n, LONGEST_RANKED_LIST))
    successor = protocol.input("successor", bound=n, whole=True)
    distance = if_positive(successor + 1, 1, 0)
    for _ in range(max(1, count_levels(protocol.machines))):
        # Pointer jumping: each node asks its successor s for the successor and the distance of s.
        # Machine indices are sent plus one, because 0 means that no message arrived.
        ((asker,),) = self_route(protocol, (successor, protocol.index + 1))
        ((beyond, further),) = self_route(protocol, (asker - 1, successor + 1, distance))
        successor, distance = beyond - 1, distance + further
    protocol.flag(successor + 1, "lies on a cycle")
    protocol.output(distance)
    return compile_protocol(protocol)


def _cumsum(protocol: Protocol, total: Word) -> Word:
    for shift, _ in _doubling_shifts(protocol.machines):
        (left,) = protocol.round((total, shift))
        total = total + left
    return total


def _cummin(protocol: Protocol, least: Word) -> Word:
    for _, shift_or_stay in _doubling_shifts(protocol.machines):
        (left,) = protocol.round((least, shift_or_stay))
        least = minimum(least, left)
    return least


def _maxsubarray(protocol: Protocol, values: Word) -> Word:
    """Computes the maximum subarray sum of every prefix, by a parallel (Hillis-Steele) scan.

    Each machine covers a window of the list that ends at its own item and doubles in each round. It
    keeps the window's total, and the largest sum of a prefix, of a suffix and of any subarray.
    """
    total = prefix = suffix = best = values
    for shift, shift_or_stay in _doubling_shifts(protocol.machines):
        left_total, left_suffix, left_prefix, left_best = protocol.round(
            (total, shift), (suffix, shift), (prefix, shift_or_stay), (best, shift_or_stay)
        )
        # A total can be hugely negative, so sums with a total go last in `maximum`. The network
        # computes max(a, b) as `a + relu(b - a)`, in which a hugely negative b costs no precision.
        total, prefix, suffix, best = (
            left_total + total,
            maximum(left_prefix, left_total + prefix),
            maximum(suffix, left_suffix + total),
            maximum(best, left_best, left_suffix + prefix),
        )
    return best


def _sort(protocol: Protocol, values: Word) -> Word:
    n = protocol.machines
    for mask in sorting_stages(n):
        partners = [i ^ mask if i ^ mask < n else i for i in range(n)]
        below, above = protocol.round(
            (values, [(min(i, partner), i) for i, partner in enumerate(partners)]),
            (values, [(max(i, partner), i) for i, partner in enumerate(partners)]),
        )
        # One of `below` and `above` is the machine's own value, so one of the first two terms
        # cancels the last. That leaves the minimum on the lower wire and the maximum on the upper.
        values = minimum(values, above) + maximum(values, below) - values
    return values


def _cummedian(protocol: Protocol, values: Word) -> Word:
    """Computes the running median by insertion sort.

    Before round k, the first k machines hold the first k values in sorted order. The round sends
    their median to machine k - 1, and inserts the next value among them.
    """
    n, median = protocol.machines, protocol.trace.word(0)
    for k in range(1, n + 1):
        shifting = range(k + 1) if k < n else ()
        new, left, low, high = protocol.round(
            (values, [(k if i in shifting else i, i) for i in range(n)]),
            (values, [((i - 1) % (k + 1) if i in shifting else i, i) for i in range(n)]),
            (values, [((k - 1) // 2, k - 1)]),
            (values, [(k // 2, k - 1)]),
        )
        # To insert the new value, each machine clips it to the interval from its left neighbour's
        # value to its own.
        values = minimum(values, new) + maximum(new, left) - new
        median = median + (low + high) / 2
    return median


def _doubling_shifts(n: int) -> list[tuple[Pairs, Pairs]]:
    """Returns the (sender, receiver) pairs for each round of a scan that shifts by 1, 2, 4, ...

    Each round has two versions of its pairs. They differ for the first machines, which have no
    sender at that distance. Those machines get nothing in the first version, and their own value in
    the second.
    """
    shifts: list[tuple[Pairs, Pairs]] = []
    for distance in (2**level for level in range(count_levels(n))):
        shift = [(i - distance, i) for i in range(distance, n)]
        shifts.append((shift, shift + [(i, i) for i in range(distance)]))
    return shifts


def _segment_sums(x: jax.Array) -> jax.Array:
    """Returns the sum of every segment, as [count, start, end]; -inf if end < start."""
    is_segment = np.tri(x.shape[1], dtype=bool).T[None]
    return jnp.where(is_segment, jnp.where(is_segment, x[:, None], 0).cumsum(axis=-1), -np.inf)


def _prefixes(x: jax.Array) -> jax.Array:
    return jnp.where(np.tri(x.shape[1], dtype=bool)[None], x[:, None], np.nan)


# JAX versions of the tasks, for checking traced calls. The tasks' own functions use NumPy.
_IN_JAX: dict[str, Callable[[jax.Array], jax.Array]] = {
    "cumsum": lambda x: jax.lax.cumsum(x, axis=1),
    "cummin": lambda x: jax.lax.cummin(x, axis=1),
    "cummedian": lambda x: jnp.nanmedian(_prefixes(x), axis=-1),
    "sort": jnp.sort,
    "maxsubarray": lambda x: jax.lax.cummax(_segment_sums(x).max(axis=1), axis=1),
}
_ALGORITHMS: dict[str, Callable[[Protocol, Word], Word]] = {
    "cumsum": _cumsum,
    "cummin": _cummin,
    "cummedian": _cummedian,
    "sort": _sort,
    "maxsubarray": _maxsubarray,
}
