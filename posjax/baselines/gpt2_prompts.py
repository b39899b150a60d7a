"""Tokenises the mixed-type tasks' prompts for GPT-2, and parses its answers as numbers."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from posjax.baselines.gpt2 import greedy_decode
from posjax.baselines.pretrained import Pretrained
from posjax.errors import InputError
from posjax.tasks.examples import Examples
from posjax.tasks.tokens.mixed import Prompts
from posjax.tasks.tokens.prompt_text import prompt_texts
from posjax.types import Array, Variables

# The number of tokens to generate. It is enough for an answer like " 012.50" and the end-of-text
# token, even if each character is a separate token.
ANSWER_TOKENS = 8
_ANSWER_CUE = ". Answer:"
_PROMPTS_PER_CALL = 32
# Prompts are padded to a multiple of this length, so that few different shapes are compiled.
_LENGTH_MULTIPLE = 8


class Texts(NamedTuple):
    """Tokenised prompts with their answers, padded on the left. Each array is [count, T].

    `real` is True for the tokens that are not padding, and `in_answer` for the answer's tokens.
    """

    tokens: Array
    real: Array
    in_answer: Array


def tokenize_examples(pretrained: Pretrained, examples: Examples) -> Texts:
    prompts = _prompt_tokens(pretrained, examples.inputs)
    answers = [
        [*pretrained.tokenizer.encode(f" {target:06.2f}").ids, pretrained.end_token]
        for target in examples.targets[:, 0]
    ]
    tokens, real = _left_padded(list(map(list.__add__, prompts, answers)))
    from_end = np.arange(tokens.shape[1])[::-1]
    return Texts(tokens, real, from_end < np.array([[len(answer)] for answer in answers]))


def parse_answer(text: str) -> float:
    """Reads one decimal number, and gives NaN for any other text.

    >>> parse_answer(" 012.50"), parse_answer(" 1.2.3")
    (12.5, nan)
    """
    return float(text) if re.fullmatch(r"\s*[0-9]+(\.[0-9]+)?\s*", text) else np.nan


def decode_answers(pretrained: Pretrained, variables: Variables, prompts: Prompts) -> np.ndarray:
    """Generates each prompt's answer greedily. An answer that is not a number becomes NaN."""
    tokens, real = _left_padded(_prompt_tokens(pretrained, prompts), _LENGTH_MULTIPLE)
    size = min(len(tokens), _PROMPTS_PER_CALL)
    decoded = []
    for start in range(0, len(tokens), size):
        rows = np.arange(start, start + size) % len(tokens)
        decoded += jax.device_get(
            greedy_decode(pretrained.model, variables, tokens[rows], real[rows], ANSWER_TOKENS)
        ).tolist()
    end = pretrained.end_token
    answers = [row[: [*row, end].index(end)] for row in decoded[: len(tokens)]]
    return np.array([parse_answer(pretrained.tokenizer.decode(answer)) for answer in answers])


def _prompt_tokens(pretrained: Pretrained, prompts: Prompts) -> list[list[int]]:
    rows = [pretrained.tokenizer.encode(text + _ANSWER_CUE).ids for text in prompt_texts(prompts)]
    longest, limit = max(map(len, rows)) + ANSWER_TOKENS, pretrained.model.n_positions
    if longest > limit:
        raise InputError(f"a prompt and its answer take {longest} tokens; this GPT-2 has {limit}")
    return rows


def _left_padded(rows: Sequence[list[int]], step: int = 1) -> tuple[np.ndarray, np.ndarray]:
    length = -(-max(map(len, rows)) // step) * step
    tokens = np.array([[-1] * (length - len(row)) + row for row in rows], np.int32)
    return np.maximum(tokens, 0), tokens >= 0
