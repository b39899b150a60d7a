"""Functions of two sequences, as a user would write them."""

import difflib
import math


def filled(a, b, column, row, step):
    d = [[row(j) for j in range(len(b) + 1)]]
    for i, x in enumerate(a, start=1):
        d.append([column(i)])
        for j, y in enumerate(b, start=1):
            d[i].append(step(d[i - 1][j], d[i][j - 1], d[i - 1][j - 1], x, y))
    return d


def no_way_in(k):
    return math.inf if k else 0


def shortest_common_supersequence(a, b):
    def step(above, left, diagonal, x, y):
        return 1 + (diagonal if x == y else min(above, left))

    return filled(a, b, int, int, step)[-1][-1]


def amerced_time_warping(a, b):
    def step(above, left, diagonal, x, y):
        return (x - y) ** 2 + min(diagonal, above + 0.3, left + 0.3)

    return filled(a, b, no_way_in, no_way_in, step)[-1][-1]


def least_ascii_sum_to_delete(a, b):
    def step(above, left, diagonal, x, y):
        return diagonal if x == y else min(above + x, left + y)

    a, b = ([ord("a") + int(symbol) for symbol in side] for side in (a, b))
    return filled(a, b, lambda i: sum(a[:i]), lambda j: sum(b[:j]), step)[-1][-1]


def frechet_distance(a, b):
    def step(above, left, diagonal, x, y):
        return max(abs(x - y), min(above, left, diagonal))

    return filled(a, b, no_way_in, no_way_in, step)[-1][-1]


def edit_distance_with_real_penalty(a, b):
    def step(above, left, diagonal, x, y):
        return min(diagonal + abs(x - y), above + abs(x), left + abs(y))

    return filled(a, b, lambda i: abs(a[:i]).sum(), lambda j: abs(b[:j]).sum(), step)[-1][-1]


def longest_common_substring(a, b):
    return difflib.SequenceMatcher(None, list(a), list(b), autojunk=False).find_longest_match().size


def edits_to_some_substring(a, b):
    def step(above, left, diagonal, x, y):
        return min(above + 1, left + 1, diagonal + (x != y))

    return min(filled(a, b, int, lambda j: 0, step)[-1])


def warping_to_some_stretch(a, b):
    def step(above, left, diagonal, x, y):
        return abs(x - y) + min(above, left, diagonal)

    return min(filled(a, b, no_way_in, lambda j: 0, step)[-1])
