"""The layouts that encode a mixed-type prompt as a sequence of nodes.

A prompt lists *items*, which are names with values, and *decoys*, which are names without values.
It then asks for an operation, such as the minimum, on some of the items.

A layout returns one-hot features of the text, [batch, N, d], and the values, [batch, N, 1]. It does
not match the names in the question to the items, because that is the task that the network must
learn. The network's answer is read at node 0.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from posjax.tasks.tokens.mixed import (
    DECOYS,
    ENTRIES,
    ITEMS,
    MARKS,
    OPERATIONS,
    QUERIED,
    SYMBOLS,
    Prompts,
)
from posjax.tasks.tokens.prompt_text import question_text

_BLANK = "?"
_QUESTIONS = [question_text(operation, _BLANK * QUERIED) for operation in OPERATIONS]
# Every character that a prompt's text can contain. `SYMBOLS` come first, so that each of them has
# the same index here as in `SYMBOLS`.
_CHARACTERS = "".join(dict.fromkeys(SYMBOLS + MARKS + "".join(_QUESTIONS)))
_NAME_CHARACTERS = len("CatA") * ENTRIES + DECOYS


class PromptLayout(NamedTuple):
    nodes: int
    encode: Callable[[Prompts], tuple[jax.Array, jax.Array]]


def _compact(prompts: Prompts) -> tuple[jax.Array, jax.Array]:
    """Uses one node for the operation, one for each item or decoy, and one per queried name."""

    def placed(array: jax.Array, before: int, after: int, fill: int = -1) -> jax.Array:
        return jnp.pad(array, ((0, 0), (before, after)), constant_values=fill)

    # An index of -1 gives an all-zero one-hot row.
    operation = placed(prompts["operation"][:, None], 0, ENTRIES + QUERIED)
    features = [
        jax.nn.one_hot(operation, len(OPERATIONS)),
        jax.nn.one_hot(placed(prompts["symbols"], 1, QUERIED), len(SYMBOLS)),
        jax.nn.one_hot(placed(prompts["marks"], 1, QUERIED), 1 + len(MARKS)),
        jax.nn.one_hot(placed(prompts["query"], 1 + ENTRIES, 0), len(SYMBOLS)),
    ]
    return jnp.concatenate(features, axis=-1), placed(prompts["values"], 1, QUERIED, 0)[..., None]


def _characters(prompts: Prompts) -> tuple[jax.Array, jax.Array]:
    """Encodes a prompt character by character, as the paper's authors do.

    It has a node for each character of the text, then a node for each item's value, and last a
    scratch node, whose features are all zero.
    """
    count = len(prompts["marks"])
    is_decoy = prompts["marks"] > 0

    def compacted(array: jax.Array, dropped: jax.Array, kept: int) -> jax.Array:
        return jnp.take_along_axis(array, jnp.argsort(dropped, axis=1)[:, :kept], axis=1)

    prefix = jnp.broadcast_to(_indices("Cat"), (count, ENTRIES, 3))
    marks = jnp.where(is_decoy, len(SYMBOLS) + prompts["marks"] - 1, -1)
    spelt = jnp.dstack([prefix, marks, prompts["symbols"]]).reshape(count, -1)
    names = compacted(spelt, spelt < 0, _NAME_CHARACTERS)

    blanks = np.flatnonzero(_indices(_QUESTIONS[0]) == _CHARACTERS.index(_BLANK))
    templates = jnp.array([_indices(question) for question in _QUESTIONS])
    question = templates[prompts["operation"]].at[:, blanks].set(prompts["query"])

    text = jnp.hstack([names, question])
    # The value nodes share one extra one-hot feature, which acts as a separate bias for them.
    kinds = jnp.hstack([text, jnp.full((count, ITEMS), len(_CHARACTERS)), jnp.full((count, 1), -1)])
    values = jnp.pad(compacted(prompts["values"], is_decoy, ITEMS), ((0, 0), (text.shape[1], 1)))
    return jax.nn.one_hot(kinds, len(_CHARACTERS) + 1), values[..., None]


def _indices(text: str) -> np.ndarray:
    return np.array([_CHARACTERS.index(character) for character in text], np.int32)


LAYOUTS = {
    "compact": PromptLayout(1 + ENTRIES + QUERIED, _compact),
    "characters": PromptLayout(_NAME_CHARACTERS + len(_QUESTIONS[0]) + ITEMS + 1, _characters),
}
