"""Converts a protocol to and from JSON.

A compiled network checks its outputs against its protocol, so the protocol is saved with the
network. The JSON is called a *listing*. It has one entry for each word (variable) of the protocol,
and an entry refers to its operands by their indices in the listing.
"""

import math

import numpy as np

from posjax.protocols import words
from posjax.protocols.words import Flag, Input, Span, Trace, Word
from posjax.types import Json


def listing_of(trace: Trace) -> Json:
    place = {word: index for index, word in enumerate(trace.words)}
    return {
        "machines": trace.machines,
        "words": [
            _line(word) | {"of": [place[operand] for operand in word.operands], "step": word.step}
            for word in trace.words
        ],
        "outputs": [place[word] for word in trace.outputs],
        "flags": [[place[flag.word], flag.reason] for flag in trace.flags],
    }


def trace_of(listing: Json) -> Trace:
    """Rebuilds a `Trace` from a listing.

    The result can be evaluated but not compiled, because its `rounds` list is not restored.
    """
    trace = Trace(listing["machines"])
    for line in listing["words"]:
        _word(trace, line, [trace.words[place] for place in line["of"]]).step = line["step"]
    trace.inputs = [word for word in trace.words if isinstance(word, Input)]
    trace.outputs = [trace.words[place] for place in listing["outputs"]]
    trace.flags = [Flag(trace.words[place], reason) for place, reason in listing["flags"]]
    return trace


def _line(word: Word) -> Json:
    match word:
        case Input():
            bound = word.span.high if word.span.high < math.inf else None
            return {"is": "input", "name": word.name, "bound": bound, "whole": word.span.whole}
        case words.Constant():
            return {"is": "constant", "values": word.values.tolist()}
        case words.Received():
            wiring = {"senders": word.senders.tolist(), "shares": word.shares.tolist()}
            return {"is": "received", **wiring}
        case words.Sum():
            return {"is": "sum", "factors": [float(factor) for factor, _ in word.terms]}
        case words.Maximum():
            return {"is": "maximum"}
        case words.IfPositive():
            return {"is": "if_positive"}
    raise TypeError(f"cannot list {word}")


def _word(trace: Trace, line: Json, operands: list[Word]) -> Word:
    match line["is"]:
        case "input":
            bound = line["bound"] or math.inf
            return Input(trace, line["name"], Span(-bound, bound, line["whole"]))
        case "constant":
            return trace.constant(np.array(line["values"]))
        case "received":
            return words.Received(operands[0], np.array(line["senders"]), np.array(line["shares"]))
        case "sum":
            return words.Sum(trace, list(zip(line["factors"], operands, strict=True)))
        case "maximum":
            return words.Maximum(*operands)
        case "if_positive":
            return words.IfPositive(*operands[:3])
    raise ValueError(f"no word is a {line['is']}")
