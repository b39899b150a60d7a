"""Destinations known only at run time: Beneš networks, self-routing, and what they can run."""

import itertools
import math

import numpy as np
import pytest

from posjax.theory import (
    Protocol,
    benes_route,
    benes_settings,
    compile_protocol,
    if_positive,
    interpret,
    list_ranking,
    maximum,
    self_route,
)


def benes_protocol(machines, words=1):
    protocol = Protocol(machines)
    protocol.output(*benes_route(protocol, *(protocol.input("x", 1000) for _ in range(words))))
    return protocol


def self_routed_protocol(machines, messages, capacity):
    """Returns a protocol whose inputs are all the destinations, and then all the values."""
    protocol = Protocol(machines)
    destinations = [protocol.input("to", machines, whole=True) for _ in range(messages)]
    values = [protocol.input("x", 1000) for _ in range(messages)]
    inbox = self_route(protocol, *zip(destinations, values, strict=True), capacity=capacity)
    protocol.output(*(word for (word,) in inbox))
    return protocol


def random_traffic(rng, count, machines, messages, capacity):
    """Returns destinations and values [messages, count, machines]. Some rows fill every inbox."""
    places = [*range(machines)] * capacity + [-1] * max(0, machines * (messages - capacity))
    drawn = np.array([rng.permutation(places)[: machines * messages] for _ in range(count)])
    drawn[rng.random(drawn.shape) < rng.choice([0, 0.3, 0.8], (count, 1))] = -1
    destinations = drawn.reshape(count, messages, machines).swapaxes(0, 1)
    return destinations, rng.uniform(-1000, 1000, destinations.shape).astype(np.float32)


def delivered(destinations, values, capacity):
    """Returns the expected inboxes [capacity, count, machines], in sender order and zero-padded."""
    inboxes = np.zeros((capacity, *values.shape[1:]))
    for row, machine in np.ndindex(values.shape[1:]):
        arrived = values[:, row].T[(destinations[:, row] == machine).T]
        inboxes[: len(arrived), row, machine] = arrived
    return inboxes


@pytest.mark.parametrize("machines", [4, 16, 32])
def test_one_set_of_benes_weights_routes_every_permutation(machines):
    rng = np.random.default_rng(machines)
    if machines == 4:
        destinations = np.array(list(itertools.permutations(range(4))))
    else:
        destinations = np.array([rng.permutation(machines) for _ in range(1000)])
    values = rng.uniform(-1000, 1000, destinations.shape).astype(np.float32)
    compiled = compile_protocol(benes_protocol(machines))
    assert compiled.model.num_layers == 2 * math.log2(machines) - 1
    assert compiled.model.num_heads == 1
    routed = compiled(values, *benes_settings(destinations))
    np.testing.assert_array_equal(np.take_along_axis(routed, destinations, axis=1), values)


@pytest.mark.parametrize("words", [1, 2, 3])
def test_benes_takes_any_number_of_machines_and_words(words):
    rng = np.random.default_rng(words)
    for machines in (1, 2, 3, 5, 6, 7, 11, 13):
        destinations, values = random_traffic(rng, 40, machines, words, words)
        routed = interpret(benes_protocol(machines, words), *values, *benes_settings(*destinations))
        expected = delivered(destinations, values, words)
        np.testing.assert_array_equal(np.reshape(routed, expected.shape), expected)


def test_compiled_benes_with_two_words_a_machine():
    destinations, values = random_traffic(np.random.default_rng(0), 100, 5, 2, 2)
    compiled = compile_protocol(benes_protocol(5, words=2))
    assert (compiled.model.num_layers, compiled.model.num_heads) == (2 * 3, 2)
    routed = compiled(*values, *benes_settings(*destinations))
    np.testing.assert_allclose(routed, delivered(destinations, values, 2), rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("destinations", "message"),
    [
        ([[1, 1, 0]], "machine 1: two messages collide"),
        ([[2, 2, 0], [1, 2, 0]], "machine 2: its inbox of 2 messages overflows"),
        ([[0, 1, 3]], "destination 3: must be -1 to 2"),
        ([[0, 1], [0, 1, 2]], "must have one shape"),
    ],
)
def test_benes_settings_refuse_what_cannot_be_routed(destinations, message):
    with pytest.raises(ValueError, match=message):
        benes_settings(*destinations)


@pytest.mark.parametrize(("messages", "capacity"), [(1, 1), (2, 2), (1, 3), (3, 2)])
def test_self_routing_takes_any_number_of_machines_and_messages(messages, capacity):
    rng = np.random.default_rng(messages)
    for machines in (1, 2, 3, 5, 8, 13):
        destinations, values = random_traffic(rng, 60, machines, messages, capacity)
        protocol = self_routed_protocol(machines, messages, capacity)
        expected = delivered(destinations, values, capacity)
        routed = np.reshape(interpret(protocol, *destinations, *values), expected.shape)
        np.testing.assert_array_equal(np.sort(routed, axis=0), np.sort(expected, axis=0))
        np.testing.assert_array_equal(routed == 0, expected == 0)


def test_compiled_self_routing_delivers_or_raises_a_flag():
    compiled = compile_protocol(self_routed_protocol(3, messages=2, capacity=2))
    # The layers: 1 makes the tags, 6 sort the 6 wires, 1 computes addresses, 3 deliver, and 1 is
    # the caller's.
    assert (compiled.model.num_layers, compiled.model.num_heads) == (12, 4)
    destinations, values = random_traffic(np.random.default_rng(0), 100, 3, 2, 2)
    expected = np.sort(delivered(destinations, values, 2), axis=0)
    np.testing.assert_array_equal(np.sort(compiled(*destinations, *values), axis=0), expected)

    destinations[:, 7] = [[1, 1, 0], [-1, 2, 1]]
    with pytest.raises(ValueError, match=r"machine 1: its inbox of 2 .* index 7 of the batch"):
        compiled(*destinations, *values)
    destinations[:, 7] = [[1, 1, 0], [-1, 2, 3]]
    with pytest.raises(ValueError, match="round 0, machine 2: sends past the last machine"):
        compiled(*destinations, *values)


def test_the_flag_is_raised_for_exactly_the_patterns_that_collide():
    protocol = self_routed_protocol(4, messages=1, capacity=1)
    for destinations in itertools.product(range(-1, 4), repeat=4):
        crowded = [str(machine) for machine in range(4) if destinations.count(machine) > 1]
        if crowded:
            with pytest.raises(ValueError, match=f"machine ({'|'.join(crowded)}): two messages"):
                interpret(protocol, destinations, np.ones(4))
        else:
            arothers = interpret(protocol, destinations, np.ones(4))
            assert arothers.tolist() == [destinations.count(machine) for machine in range(4)]


def test_self_routing_refuses_malformed_messages():
    protocol = Protocol(4)
    x = protocol.input("x", bound=3)
    with pytest.raises(ValueError, match="destination must be made from inputs with whole=True"):
        self_route(protocol, (x, x))
    with pytest.raises(ValueError, match=r"takes messages \(destination, word"):
        self_route(protocol, protocol.index, x)


@pytest.mark.parametrize(
    "n", [4, *(pytest.param(n, marks=[pytest.mark.slow, pytest.mark.exhaustive]) for n in (7, 16))]
)
def test_list_ranking_by_pointer_jumping(n):
    rng = np.random.default_rng(n)
    successors, distances = np.full((300, n), -1), np.zeros((300, n))
    for row in range(300):  # Each row is one linked list, or two in every third row.
        for nodes in np.split(rng.permutation(n), [] if row % 3 else [rng.integers(n)]):
            successors[row, nodes[:-1]] = nodes[1:]
            distances[row, nodes] = np.arange(len(nodes))[::-1]
    ranker, k = list_ranking(n), math.ceil(math.log2(n))
    assert (ranker.model.num_layers, ranker.model.num_heads) == (k * (k * k + 3 * k + 4) + 1, 3)
    np.testing.assert_array_equal(ranker(successors), distances)

    successors[0] = [2, 2, *[-1] * (n - 2)]
    with pytest.raises(ValueError, match="machine 2: two messages collide"):
        ranker(successors)
    successors[0] = [-1, 2, 3, 1, *[-1] * (n - 4)]
    with pytest.raises(ValueError, match="machine 1: lies on a cycle"):
        ranker(successors)


def test_a_standard_attention_layer_runs_on_n_squared_machines():
    """Machine (i, j) scores key j for query i, and each row finds its best by a tournament."""
    n, features, largest = 4, 2, 3
    rng = np.random.default_rng(0)
    w_query, w_key = rng.integers(-1, 2, (2, features, features))
    w_value = rng.normal(size=features)
    protocol = Protocol(n * n)
    cells = list(itertools.product(range(n), repeat=2))

    def project(weights):
        return sum(weight * word for weight, word in zip(weights, token, strict=True))

    def square(z):  # Exact for an integer z, which here is at most 2 * features * largest.
        size = abs(z)
        return size + 2 * sum(maximum(size - t, 0) for t in range(1, 2 * features * largest))

    token = [protocol.input("x", largest, whole=True) for _ in range(features)]
    along_rows = [(i * n, i * n + j) for i, j in cells]  # Token i starts on machine (i, 0).
    down_columns = [(j * n, i * n + j) for i, j in cells]
    *arrived, value = protocol.round(
        *((project(column), along_rows) for column in w_query.T),
        *((project(column), down_columns) for column in (*w_key.T, w_value)),
    )
    pairs = zip(arrived[:features], arrived[features:], strict=True)
    score = sum(square(q + k) - square(q - k) for q, k in pairs)  # 4 q . k
    for distance in (1, 2):
        from_the_right = [(i * n + min(j + distance, n - 1), i * n + j) for i, j in cells]
        other, its_value = protocol.round((score, from_the_right), (value, from_the_right))
        score, value = maximum(score, other), if_positive(other - score, its_value, value)
    protocol.output(value)
    compiled = compile_protocol(protocol)

    x = rng.integers(-largest, largest + 1, (300, n, features))
    winners = ((x @ w_query) @ (x @ w_key).mT).argmax(axis=-1)
    assert len(np.unique(winners)) == n
    inputs = np.zeros((features, 300, n * n))
    inputs[..., ::n] = np.moveaxis(x, -1, 0)
    assert compiled.model.num_layers == 1 + math.log2(n)
    expected = np.take_along_axis(x @ w_value, winners, axis=1)
    np.testing.assert_allclose(compiled(*inputs)[:, ::n], expected, rtol=0, atol=1e-5)
