"""The 62 tasks of MIPS (Michaud et al., 2024, arXiv:2402.05110), restated as folds.

A fold is a loop that updates a state with each item of a list. Items before the start of the list
count as 0.

The inputs are discrete symbols if they are bits, digits that are added or compared, or items that
are only tested. A pair of such inputs is encoded as one symbol. A target that is a Boolean or a
digit is treated as classification.
"""

import math
from collections.abc import Callable
from typing import Any

from posjax.benchmarks.suites.problems import SuiteTask, last, on_numbers, on_symbols

PUBLISHED = "MIPS solves 32, by testing on sequences of 10 or 20"


def _window(size: int, output: Callable[..., Any]) -> dict[str, Any]:
    """Returns the keywords of a fold whose state is the latest `size` items, newest first."""
    return {
        "step": lambda window, x: (x, *window[:-1]),
        "start": (0,) * size,
        "output": lambda window: output(*window),
    }


def _each_symbol(count: int, test: Callable[[int], Any]) -> SuiteTask:
    return on_symbols(count, lambda _, x: test(x), 2, start=0)


def _addition(base: int) -> SuiteTask:
    def step(state: tuple[Any, Any], pair: int) -> tuple[Any, Any]:
        return divmod(state[0] + sum(divmod(pair, base)), base)

    return on_symbols(base**2, step, base, start=(0, 0), output=last)


def _sum_modulo(modulus: int, symbols: int, term: Callable[[int], int] = int) -> SuiteTask:
    return on_symbols(symbols, lambda total, x: (total + term(x)) % modulus, modulus, start=0)


def _long_division(divisor: int) -> SuiteTask:
    def step(state: tuple[Any, Any], bit: int) -> tuple[Any, Any]:
        return divmod(2 * state[1] + bit, divisor)

    return on_symbols(2, step, 2, start=(0, 0), output=lambda state: state[0])


def _majority(symbols: int) -> SuiteTask:
    def step(counts: tuple[Any, ...], x: int) -> list[Any]:
        return [count + (symbol == x) for symbol, count in enumerate(counts)]

    def commonest(counts: tuple[Any, ...]) -> int:
        return max(range(symbols), key=counts.__getitem__)

    return on_symbols(symbols, step, symbols, start=(0,) * symbols, output=commonest)


def _alternate(*bits: Any) -> Any:
    return all(bits[at] != bits[at + 1] for at in range(len(bits) - 1))


def _parentheses(state: tuple[Any, Any], bit: int) -> tuple[Any, Any]:
    depth = state[0] + (-1 if bit else 1)
    return depth, min(state[1], depth)


def _palindrome(state: tuple[Any, Any, Any], bit: int) -> tuple[Any, Any, Any]:
    """Appends a bit to two binary numbers: the bits so far read forwards, and read backwards.

    The bits are a palindrome if the two numbers are equal. The state also holds the place value
    that the next bit will have in the backwards number.
    """
    forwards, backwards, power = state
    return 2 * forwards + bit, backwards + bit * power, 2 * power


def _newton(force: Callable[[Any, Any], Any]) -> SuiteTask:
    def step(state: tuple[Any, Any], x: Any) -> tuple[Any, Any]:
        velocity = state[0] + force(x, state[1])
        return velocity, state[1] + velocity

    return on_numbers(-10, 10, step, start=(0, 0), output=last)


def _magnetic(state: tuple[Any, ...], x: tuple[Any, Any]) -> tuple[Any, ...]:
    u, v = state[0] + x[0] - state[1], state[1] + x[1] + state[0]
    return u, v, state[2] + u, state[3] + v


def problems() -> dict[str, SuiteTask]:
    return {
        "Binary_Addition": _addition(2),
        **{f"Base_{base}_Addition": _addition(base) for base in range(3, 8)},
        "Bitwise_Xor": _each_symbol(4, lambda pair: pair in (1, 2)),
        "Bitwise_Or": _each_symbol(4, lambda pair: pair > 0),
        "Bitwise_And": _each_symbol(4, lambda pair: pair == 3),
        "Bitwise_Not": _each_symbol(2, lambda bit: 1 - bit),
        **{
            f"Parity_Last{size}": on_symbols(2, classes=2, **_window(size, lambda *w: sum(w) % 2))
            for size in (2, 3, 4)
        },
        "Parity_All": _sum_modulo(2, 2),
        "Parity_Zeros": _sum_modulo(2, 2, lambda bit: 1 - bit),
        "Evens_Counter": on_symbols(10, lambda count, x: count + 1 - x % 2, start=0),
        "Sum_All": on_numbers(0, 99, lambda total, x: total + x),
        **{
            f"Sum_Last{size}": on_numbers(0, 99, **_window(size, lambda *window: sum(window)))
            for size in range(2, 8)
        },
        "Current_Number": on_numbers(0, 99, lambda _, x: x),
        **{
            f"Prev{lag}": on_numbers(0, 99, **_window(lag + 1, lambda *window: window[-1]))
            for lag in range(1, 6)
        },
        "Previous_Equals_Current": on_symbols(8, classes=2, **_window(2, lambda a, b: a == b)),
        "Diff_Last2": on_numbers(-100, 99, **_window(2, lambda a, b: a - b)),
        "Abs_Diff": on_numbers(-100, 99, **_window(2, lambda a, b: abs(a - b))),
        "Abs_Current": on_numbers(-100, 99, **_window(1, abs)),
        "Diff_Abs_Values": on_numbers(-100, 99, **_window(2, lambda a, b: abs(a) - abs(b))),
        "Min_Seen": on_numbers(0, 9, min),
        "Max_Seen": on_numbers(0, 99, max),
        **{f"Majority_0_{top}": _majority(top + 1) for top in (1, 2, 3)},
        "Evens_Detector": _each_symbol(10, lambda x: x % 2 == 0),
        "Perfect_Square_Detector": _each_symbol(20, lambda x: math.isqrt(x) ** 2 == x),
        "Bit_Palindrome": on_symbols(
            2, _palindrome, 2, start=(0, 0, 1), output=lambda state: state[0] == state[1]
        ),
        "Balanced_Parenthesis": on_symbols(
            2, _parentheses, 2, start=(0, 0), output=lambda state: state[0] == state[1] == 0
        ),
        "Parity_Bits_Mod2": on_symbols(2, lambda parity, _: 1 - parity, 2, start=1),
        **{
            f"Alternating_Last{size}": on_symbols(2, classes=2, **_window(size, _alternate))
            for size in (3, 4)
        },
        "Bit_Shift_Right": on_symbols(2, classes=2, **_window(2, lambda _, before: before)),
        "Bit_Dot_Prod_Mod2": _sum_modulo(2, 4, lambda pair: pair == 3),
        **{f"Div_{divisor}": _long_division(divisor) for divisor in (3, 5, 7)},
        **{f"Add_Mod_{modulus}": _sum_modulo(modulus, modulus) for modulus in range(3, 9)},
        "Dithering": on_symbols(
            16, lambda s, x: divmod(s[1] + x, 15), 2, start=(0, 0), output=lambda state: state[0]
        ),
        "Newton_Freebody": _newton(lambda x, position: x),
        "Newton_Gravity": _newton(lambda x, position: x - 1),
        "Newton_Spring": _newton(lambda x, position: x - position),
        "Newton_Magnetic": on_numbers(
            -10, 10, _magnetic, start=(0,) * 4, output=lambda state: state[2:], in_features=2
        ),
    }
