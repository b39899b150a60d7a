"""Writes a `PairTable` as pseudo-code, or as the source of a module that imports only JAX."""

import inspect

from posjax.algorithms.tables.pairs import sweeps
from posjax.algorithms.tables.pairs.items import EQUALITY, FEATURES
from posjax.algorithms.tables.pairs.table import (
    CORNER,
    FIRST_COLUMN,
    FIRST_ROW,
    INNER,
    NEIGHBOURS,
    OFFSETS,
    REGIONS,
    PairTable,
    TableRegister,
    read_from,
)
from posjax.algorithms.tables.rules import (
    as_jax,
    as_pseudocode,
    constant_rule,
    number_test,
    number_text,
)

_PLACES = {CORNER: ("0", "0"), FIRST_COLUMN: ("i", "0"), FIRST_ROW: ("0", "j"), INNER: ("i", "j")}
_ITEMS = {CORNER: (), FIRST_COLUMN: ("a",), FIRST_ROW: ("b",), INNER: ("a", "b")}

_TITLE = "A dynamic program on two sequences, learned by posjax. Call `run(a, b)`."
_RUN = '''\
@jax.jit(static_argnames="parallel")
def run(a, b, a_length=None, b_length=None, parallel=None):
    """Returns the answers for a [..., m] and b [..., n], whose batch axes broadcast.

    Give the lengths if the sequences are padded. A bad item or length gives NaN. `parallel` picks
    anti-diagonals or rows; by default the device and the size of the batch decide.
    """
    a, b = jnp.asarray(a), jnp.asarray(b)
    batch = jnp.broadcast_shapes(a.shape[:-1], b.shape[:-1])
    dtype = {dtype}
    (a, a_length), (b, b_length) = batch_last(a, a_length, batch), batch_last(b, b_length, batch)
    is_valid = is_sequence(is_item(a), a_length) & is_sequence(is_item(b), b_length)
{body}
    return jnp.where(is_valid, answer, jnp.nan).reshape(batch)
'''


def pseudocode(table: PairTable) -> str:
    implied = [
        r.name for r in table.registers[1:] if r == TableRegister.from_inner(r.name, r.inner)
    ]
    note = f"# The borders of {', '.join(implied)}: as below, without the cells that do not exist."

    def assignments(region: str) -> list[str]:
        names, rules = cell_names(table, region), table.rules(region)
        shown = (name for name in rules if region == INNER or name not in implied)
        return [f"{names[name]} = {as_pseudocode(rules[name], names)}" for name in shown]

    lines = [f"{name} = {listing}" for name, listing in _listings(table).items()]
    if table.limits:
        lines.append(f"# It takes only {table.limits}.")
    if table.if_empty is not None:
        lines.append(f"if m == 0 or n == 0: return {number_text(table.if_empty)}")
    answer = as_pseudocode(table.answer, {name: f"{name}[m, n]" for name in table.names})
    return "\n".join(
        [
            *lines,
            *(line for region in REGIONS[:-1] for line in assignments(region)),
            *([note] if implied else []),
            "for i in 1..m, j in 1..n:  # All cells with the same i + j can run at once.",
            *(f"    {line}" for line in assignments(INNER)),
            f"return sqrt({answer})" if table.takes_root else f"return {answer}",
        ]
    )


def cell_names(table: PairTable, region: str) -> dict[str, str]:
    """Maps each variable of this region's rules to its pseudo-code, such as `d[i - 1, j]`."""
    (i, j), a, b = _PLACES[region], "a[i]", "b[j]"
    names = {name: feature.text.format(a=a, b=b) for name, feature in FEATURES.items()}
    names |= {name: score.pseudocode(name, a, b) for name, score in table.scores.items()}
    for name in table.names:
        names[name] = f"{name}[{i}, {j}]"
        for neighbour, (down, across) in OFFSETS.items():
            names[read_from(name, neighbour)] = f"{name}[{i}{' - 1' * down}, {j}{' - 1' * across}]"
    return names


def module_text(table: PairTable) -> str:
    summary = "\n".join(f"    {line}" for line in pseudocode(table).splitlines())
    _, _, engine = inspect.getsource(sweeps).split('"""', 2)
    parts = [
        f'"""{_TITLE}\n\n{summary}\n"""',
        engine.strip() + "\n",
        *(f"{name.upper()} = {listing}\n" for name, listing in _listings(table).items()),
        *(_function(table, region) for region in REGIONS),
        f"def is_item(x):\n    return {_item_test(table)}\n",
        _run(table),
    ]
    return "\n\n".join(parts)


def _listings(table: PairTable) -> dict[str, str]:
    listed = {name: score for name, score in table.scores.items() if score.kind != EQUALITY}
    return {name: score.listing(table.num_symbols or 0) for name, score in listed.items()}


def _function(table: PairTable, region: str) -> str:
    names = {name: feature.text.format(a="a", b="b") for name, feature in FEATURES.items()}
    names |= {name: s.jax_code(name, table.num_symbols or 0) for name, s in table.scores.items()}
    lines = [
        f"{_as_tuple([read_from(name, neighbour) for name in table.names])} = {neighbour}"
        for neighbour in NEIGHBOURS[region]
    ]
    lines += [f"{name} = {as_jax(rule, names)}" for name, rule in table.rules(region).items()]
    head = f"def {region}({', '.join([*NEIGHBOURS[region], *_ITEMS[region]])}):"
    return "\n    ".join([head, *lines, f"return {_as_tuple(table.names)}"]) + "\n"


def _item_test(table: PairTable) -> str:
    if table.num_symbols and not table.alphabet.is_open:
        return f"(x >= 0) & (x < {table.num_symbols}) & (x % 1 == 0)"
    return number_test(table.limits)


def _run(table: PairTable) -> str:
    lines = []
    if not table.alphabet.is_open:
        kind = "jnp.int32" if table.num_symbols else "dtype"
        lines.append(f"a, b = a.astype({kind}), b.astype({kind})")
    answer = as_jax(table.answer, {})
    lines += [
        f"rules = CellRules({', '.join(REGIONS)})",
        f"{_as_tuple(table.names)} = last_cell(rules, a, b, a_length, b_length, dtype, parallel)",
        f"answer = jnp.sqrt({answer})" if table.takes_root else f"answer = {answer}",
    ]
    if table.if_empty is not None:
        value = as_jax(constant_rule(table.if_empty), {})
        lines.append(f"answer = jnp.where((a_length == 0) | (b_length == 0), {value}, answer)")
    # A sum in half precision would stop growing after a few hundred items.
    of_numbers = "jnp.promote_types(jnp.result_type(a, b, float), jnp.float32)"
    dtype = "jnp.result_type(float)" if table.num_symbols else of_numbers
    return _RUN.format(dtype=dtype, body="\n".join(f"    {line}" for line in lines))


def _as_tuple(names: list[str]) -> str:
    return ", ".join(names) if len(names) > 1 else f"({names[0]},)"
