"""Converts mixed-type prompts between text and arrays."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from posjax.errors import InputError
from posjax.tasks.tokens.mixed import DECOYS, ITEMS, MARKS, OPERATIONS, QUERIED, SYMBOLS, Prompts

EXAMPLE = (
    "CatA 1.5, CatB 2, CatC 0.7, CatD 3, CatE 1, CatF 2.5, CatG 4, CatH 2. "
    "Find min of categories CatA, CatB, CatD and CatG"
)

_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_ENTRY = re.compile(
    rf"(?i:cat)(?P<mark>[{re.escape(MARKS)}]?)(?P<symbol>\w+)(?:\s*[:=\s]\s*(?P<value>{_NUMBER}))?"
)
_QUESTION = re.compile(
    r"\bfind\s+(?:the\s+)?(?P<operation>\w+)\s+of\s+(?:categories\b)?", re.IGNORECASE
)
_SEPARATORS = re.compile(r"\band\b|[\s,;.?]")


def question_text(operation: str, symbols: Sequence[str]) -> str:
    *first, last = (f"Cat{symbol}" for symbol in symbols)
    return f"Find {operation} of categories {', '.join(first)} and {last}"


def prompt_texts(prompts: Prompts) -> list[str]:
    """Writes each prompt as `parse_prompts` reads it, with values rounded to two decimals."""

    def entry(symbol: int, mark: int, value: float) -> str:
        return _name(symbol, mark) + ("" if mark else f" {value:.2f}")

    listings = map(zip, prompts["symbols"], prompts["marks"], prompts["values"])
    return [
        ", ".join(entry(*fields) for fields in listing)
        + ". "
        + question_text(OPERATIONS[operation], [SYMBOLS[symbol] for symbol in query])
        for listing, query, operation in zip(
            listings, prompts["query"], prompts["operation"], strict=True
        )
    ]


def untrained_names(prompts: Prompts) -> list[str]:
    """Returns the names and decoys whose letter or mark never occurs in training."""
    entries = zip(prompts["symbols"].flat, prompts["marks"].flat, strict=True)
    return [
        _name(symbol, mark)
        for symbol, mark in dict.fromkeys(entries)
        if symbol >= len(SYMBOLS) // 2 or mark > len(MARKS) // 2
    ]


def parse_prompts(texts: Sequence[str], operations: Sequence[str]) -> Prompts:
    """Parses prompts from text into arrays.

    To match the training prompts, the items are sorted by name, and decoys are added to a prompt
    that has fewer than two.

    Raises:
        InputError: if a prompt cannot be read. The message is about the first such prompt.
    """
    if not len(texts) or not all(isinstance(text, str) for text in texts):
        raise InputError(f"expected prompts as text, like {EXAMPLE!r}")
    entries, query, operation = zip(*(_parse(text, operations) for text in texts), strict=True)
    symbols, marks, values = np.moveaxis(np.array(entries), -1, 0)
    return Prompts(
        symbols=symbols.astype(np.int32),
        marks=marks.astype(np.int32),
        values=values.astype(np.float32),
        query=np.array(query, np.int32),
        operation=np.array(operation, np.int32),
    )


def _parse(
    text: str, operations: Sequence[str]
) -> tuple[list[tuple[int, int, float]], list[int], int]:
    for word in text.split():
        # Refuse superscripts and fraction signs. The Unicode normalisation below would turn them
        # into ordinary digits, and so change the number.
        if any(unicodedata.category(character) == "No" for character in word):
            raise InputError(f"cannot read {word.rstrip(',.;')!r}; write it as 1000, 1e3 or 0.5")
    text = unicodedata.normalize("NFKC", text)
    question = _QUESTION.search(text)
    if question is None:
        raise InputError(f"the prompt has no question; it must be like {EXAMPLE!r}")
    operation = question["operation"].lower().removesuffix("imum")
    if operation not in operations:
        raise InputError(f"this model finds the {' or '.join(operations)}, not the {operation}")

    entries = list(map(_entry, _names(text[: question.start()])))
    items = sorted(entry for entry in entries if not entry[1])
    symbols = {symbol for symbol, _, _ in items}
    if not len(symbols) == len(items) == ITEMS or len(entries) > ITEMS + DECOYS:
        raise InputError(
            f"the prompt must list {ITEMS} different names with values and up to {DECOYS} decoys, "
            f"but has {len(items)} values, {len(symbols)} names and "
            f"{len(entries) - len(items)} decoys"
        )
    in_order = iter(items)
    entries = [entry if entry[1] else next(in_order) for entry in entries]
    entries += [(0, 1, 0.0)] * (ITEMS + DECOYS - len(entries))

    asked = _names(text[question.end() :])
    for name in asked:
        if name["mark"] or name["value"] or _symbol(name) not in symbols:
            raise InputError(f"the question asks for {name[0]}, which is not a listed name")
    query = sorted({_symbol(name) for name in asked})
    if not len(query) == len(asked) == QUERIED:
        raise InputError(f"the question must ask for {QUERIED} different names")
    return entries, query, OPERATIONS.index(operation)


def _name(symbol: int, mark: int) -> str:
    return f"Cat{MARKS[mark - 1] if mark else ''}{SYMBOLS[symbol]}"


def _names(text: str) -> list[re.Match[str]]:
    if stray := _SEPARATORS.sub(" ", _ENTRY.sub(" ", text)).split():
        raise InputError(f"cannot read {stray[0]!r}; the prompt must be like {EXAMPLE!r}")
    return list(_ENTRY.finditer(text))


def _entry(name: re.Match[str]) -> tuple[int, int, float]:
    if bool(name["mark"]) == bool(name["value"]):
        raise InputError(f"{name[0]}: a name must have a value, and a decoy must have none")
    value = float(name["value"] or 0)
    if not 0 <= value <= float(np.finfo(np.float32).max):
        raise InputError(f"{name[0]}: values must be 0 or more, and finite in float32")
    return _symbol(name), 1 + MARKS.index(name["mark"]) if name["mark"] else 0, value


def _symbol(name: re.Match[str]) -> int:
    if name["symbol"] not in list(SYMBOLS):
        raise InputError(f"{name[0]}: names must be CatA to CatT, or the untrained Cata to Catt")
    return SYMBOLS.index(name["symbol"])
