"""The five list tasks and list ranking, as protocols.

The list tasks use no constant and no `if_positive`, so they need no bound and hold at any scale.
A machine's role comes from who sends to it: a machine with nothing to do is sent 0, or its own
word, whichever the local step ignores.
"""

from collections.abc import Callable

from posjax.errors import InputError, named
from posjax.predictor import Predictor
from posjax.storage.saved import Origin
from posjax.tasks.registry import canonical_name
from posjax.theory.compiler.compiled import CompiledProtocol
from posjax.theory.compiler.exact import KIND, exact_predictor
from posjax.theory.compiler.weights import DEFAULT_ERROR, compile_protocol
from posjax.theory.limits import LONGEST_LIST, LONGEST_RANKED_LIST, check_count
from posjax.theory.protocols.networks import ceil_log2, sorting_stages
from posjax.theory.protocols.operations import if_positive, maximum, minimum
from posjax.theory.protocols.protocol import Pairs, Protocol
from posjax.theory.protocols.routing import self_route
from posjax.theory.protocols.words import Word


def exact_model(task: str, n: int, error: float = DEFAULT_ERROR) -> Predictor:
    """A predictor for one of the five list tasks, with constructed weights.

    A call warns of any output that is not the task's. It gives float32, and within
    `jax.enable_x64(True)` float64.

    Args:
        task: cumsum, cummin, cummedian, sort or maxsubarray.
        n: the length of its lists, up to 128.
        error: the most that soft attention may add to an output, as a multiple of the list's
            largest magnitude. At the default or under it, attention saturates and adds 0.

    Example:
        >>> exact_model("sort", 3)([1e9, 1, 2]).tolist()
        [1.0, 2.0, 1000000000.0]
    """
    task = _exact_task(task)
    protocol = Protocol(check_count("n", n, LONGEST_LIST))
    protocol.output(_ALGORITHMS[task](protocol, protocol.input("values")))
    params = {"network": compile_protocol(protocol, error).variables["params"]}
    config = {"kind": KIND, "task": task, "n": protocol.machines, "error": float(error)}
    return exact_predictor(params, Origin(config, []))


def _exact_task(task: str) -> str:
    """The task's full name, if it has an exact model."""
    try:
        name = None if ":" in task else canonical_name(task)
    except InputError:
        name = None
    if name not in _ALGORITHMS:
        raise InputError(
            f"{named('task', task)}: has no exact model; must be one of {', '.join(_ALGORITHMS)}"
        )
    return name


def list_ranking(n: int) -> CompiledProtocol:
    """A network that gives each node of a linked list its distance from the end.

    Its input is each node's successor, or -1 at an end. Several lists may share the n nodes.
    It refuses two nodes with one successor, and cycles.

    Args:
        n: the number of nodes, up to 512.

    Example:
        >>> list_ranking(2)([1, -1]).tolist()
        [1.0, 0.0]
    """
    protocol = Protocol(check_count("n", n, LONGEST_RANKED_LIST))
    successor = protocol.input("successor", bound=n, whole=True)
    distance = if_positive(successor + 1, 1, 0)
    for _ in range(max(1, ceil_log2(protocol.machines))):
        # Pointer jumping: ask the successor for its own, and its distance. Machine numbers
        # travel plus one, since 0 is what arrives when nothing does.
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
    """Each machine sums up a window: its total, and its best prefix, suffix and run."""
    total = prefix = suffix = best = values
    for shift, shift_or_stay in _doubling_shifts(protocol.machines):
        left_total, left_suffix, left_prefix, left_best = protocol.round(
            (total, shift), (suffix, shift), (prefix, shift_or_stay), (best, shift_or_stay)
        )
        # A total can be far below every output. As a second operand it costs no precision.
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
        # One of the two is the machine's own value, so one of these terms cancels the last.
        values = minimum(values, above) + maximum(values, below) - values
    return values


def _cummedian(protocol: Protocol, values: Word) -> Word:
    """Insertion sort. Round k finds k values sorted, reads their median, and inserts the next."""
    n, median = protocol.machines, protocol.trace.word(0)
    for k in range(1, n + 1):
        shifting = range(k + 1) if k < n else ()
        new, left, low, high = protocol.round(
            (values, [(k if i in shifting else i, i) for i in range(n)]),
            (values, [((i - 1) % (k + 1) if i in shifting else i, i) for i in range(n)]),
            (values, [((k - 1) // 2, k - 1)]),
            (values, [(k // 2, k - 1)]),
        )
        # The new value, clipped to lie between the left neighbour's and the machine's own.
        values = minimum(values, new) + maximum(new, left) - new
        median = median + (low + high) / 2
    return median


def _doubling_shifts(n: int) -> list[tuple[Pairs, Pairs]]:
    """Shifts by 1, 2, 4... The first machines get nothing, or in the second form their own."""
    shifts: list[tuple[Pairs, Pairs]] = []
    for distance in (2**level for level in range(ceil_log2(n))):
        shift = [(i - distance, i) for i in range(distance, n)]
        shifts.append((shift, shift + [(i, i) for i in range(distance)]))
    return shifts


_ALGORITHMS: dict[str, Callable[[Protocol, Word], Word]] = {
    "cumsum": _cumsum,
    "cummin": _cummin,
    "cummedian": _cummedian,
    "sort": _sort,
    "maxsubarray": _maxsubarray,
}
