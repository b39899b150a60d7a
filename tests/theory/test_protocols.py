"""The protocol language, its interpreter and its compiler."""

import itertools
import operator

import jax
import numpy as np
import optax
import pytest
from random_protocols import random_protocol

import posjax
from posjax.theory import Protocol, compile_protocol, if_positive, interpret, maximum


def shift(machines, distance=1):
    return [(i, i + distance) for i in range(machines - distance)]


@pytest.mark.parametrize("seed", range(60))
def test_random_protocols_compile_to_what_the_interpreter_does(seed):
    rng = np.random.default_rng(seed)
    protocol = random_protocol(rng)
    shape = (200, protocol.machines)
    inputs = rng.uniform(-10, 10, shape), rng.integers(-5, 6, shape)
    expected = np.array(interpret(protocol, *inputs))
    assert expected.std(axis=1).max() > 0.1
    compiled, tolerance = compile_protocol(protocol), 1e-6 * np.abs(expected).max()
    np.testing.assert_allclose(compiled(*inputs), expected, rtol=0, atol=tolerance)
    # Also test a traced call, which goes through the Flax module, but only twice as it must
    # compile.
    if seed < 2:
        np.testing.assert_allclose(jax.jit(compiled)(*inputs), expected, rtol=0, atol=tolerance)


def test_the_interpreter_on_a_worked_example():
    protocol = Protocol(3)
    x = protocol.input("x", bound=9)
    left, first = protocol.round((x, shift(3)), (2 * x, [(0, 0), (0, 1), (0, 2)]))
    protocol.output(left, maximum(x, first), if_positive(protocol.index - 1, abs(x), 1 - x / 2))
    assert np.array(interpret(protocol, [1, 4, -6])).tolist() == [
        [0, 1, 4],
        [2, 4, 2],
        [0.5, -1, 6],
    ]


def test_a_word_can_be_scaled_by_each_machines_constant():
    protocol = Protocol(4)
    a, index = protocol.input("a"), protocol.index
    mean, signed = a / protocol.constant([1, 2, 3, 4]), (2 * index - 3) * a
    protocol.output(a * (index == 0), mean, signed, a + 6 / (index + 1) * (index >= 2))
    expected = [[6, 0, 0, 0], [6, -3, 4, 2.5e8], [-18, 6, 12, 3e9], [6, -6, 14, 1e9 + 1.5]]
    values, compiled = np.array([6, -6, 12, 1e9]), compile_protocol(protocol)
    np.testing.assert_allclose(interpret(protocol, values), expected, rtol=1e-15)
    np.testing.assert_allclose(compiled(values), expected, rtol=1e-7)
    np.testing.assert_allclose(jax.jit(compiled)(values), expected, rtol=1e-6)


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_constants_compare_as_arrays_do(name):
    protocol, compare = Protocol(3), getattr(operator, name)
    a, index = protocol.input("a"), protocol.index
    protocol.output(
        a * compare(index, 1), a * compare(np.int64(1), index), compare(index, 2 - index)
    )
    machines = np.arange(3)
    expected = [compare(machines, 1), compare(1, machines), compare(machines, 2 - machines)]
    np.testing.assert_array_equal(interpret(protocol, [1, 1, 1]), expected)


def test_the_error_falls_with_the_temperature_as_the_bound_says():
    protocol = Protocol(8)
    (first,) = protocol.round((protocol.input("x"), [(0, i) for i in range(8)]))
    protocol.output(first)
    worst_case = np.array([1.0] + [-1.0] * 7)
    errors = []
    for temperature in (3, 4, 5, 6):
        compiled = compile_protocol(protocol, temperature=temperature)
        assert compiled.error == pytest.approx(2 * 8 * np.exp(-2 * temperature))
        errors.append(np.abs(compiled(worst_case) - 1).max())
        assert 0.9 * compiled.error < errors[-1] <= compiled.error
    for warmer, colder in itertools.pairwise(errors):
        assert warmer / colder == pytest.approx(np.exp(2), rel=0.03)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_requested_error_is_met_over_many_rounds(seed):
    rng = np.random.default_rng(seed)
    protocol = Protocol(6)
    word = protocol.input("x")
    for _ in range(4):
        (other,) = protocol.round((word, enumerate(rng.permutation(6))))
        word = maximum(word, 2 * other) - other + protocol.index / 5
    protocol.output(word)
    x = rng.uniform(-3, 3, (500, 6))
    errors = []
    for requested in (10.0, 1.0, 0.1):
        compiled = compile_protocol(protocol, error=requested)
        assert compiled.error == pytest.approx(requested)
        errors.append(np.abs(compiled(x) - interpret(protocol, x)).max())
        assert errors[-1] <= 3 * requested
    assert errors[0] > 5 * errors[1] > 25 * errors[2]


def test_a_layer_a_round_a_head_a_message_and_one_scratch_node():
    protocol = Protocol(5)
    x = 2 * protocol.input("x") + 1
    for _ in range(3):
        near, far = protocol.round((x, shift(5)), (x, shift(5, 2)))
        x = near - far
    protocol.output(x)
    compiled = compile_protocol(protocol)
    assert type(compiled.model) is posjax.PositionalTransformer
    assert (compiled.model.num_layers, compiled.model.num_heads) == (3, 2)
    x, p = compiled.encode(np.arange(5))
    assert x.tolist() == [[0, 1], [1, 1], [2, 1], [3, 1], [4, 1], [0, 0]]
    assert p.tolist() == np.eye(6).tolist()
    fresh = jax.eval_shape(compiled.model.init, jax.random.key(0), x, p)
    assert jax.tree.map(np.shape, fresh) == jax.tree.map(np.shape, compiled.variables)
    program = str(jax.make_jaxpr(compiled.model.apply)(compiled.variables, x, p))
    assert " exp " in program
    assert not any(operation in program for operation in ("gather", "sort", "callback"))


@pytest.mark.parametrize(("split", "layers", "depth"), [(False, 1, 3), (True, 3, 1)])
def test_a_deep_step_gets_a_deeper_mlp_or_more_layers(split, layers, depth):
    protocol = Protocol(2)
    x = protocol.input("x")
    for level in range(3):
        if split and level:
            protocol.round()
        x = abs(x) - 1
    protocol.output(x)
    compiled = compile_protocol(protocol)
    assert (compiled.model.num_layers, len(compiled.model.mlp_features)) == (layers, depth)
    assert compiled([7, -0.25]).tolist() == [4, -0.75]


def test_a_loose_bound_costs_no_precision():
    protocol = Protocol(2)
    x = protocol.input("x", bound=1e12)
    protocol.output(if_positive(protocol.index, x, -x))
    values = np.float32([1.2345e-3, 6.789e-4])
    assert compile_protocol(protocol)(values).tolist() == [-values[0], values[1]]


def test_compiled_weights_can_be_fine_tuned():
    protocol = Protocol(4)
    x = protocol.input("x")
    protocol.output(x + protocol.round((x, shift(4)))[0])
    compiled = compile_protocol(protocol, temperature=2)
    values = np.random.default_rng(0).normal(size=(64, 4))
    inputs, wanted = compiled.encode(values), values + np.roll(values, 1, axis=1)
    optimizer = optax.adam(0.05)

    def loss(variables):
        return ((compiled.model.apply(variables, *inputs)[:, :4, 0] - wanted) ** 2).mean()

    @jax.jit
    def step(variables, state):
        value, gradients = jax.value_and_grad(loss)(variables)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(variables, updates), state, value

    variables, state, losses = compiled.variables, optimizer.init(compiled.variables), []
    for _ in range(300):
        variables, state, value = step(variables, state)
        losses.append(value)
    # That requires learning a new message, from the last machine.
    assert losses[-1] < losses[0] / 100


def test_colliding_messages_are_refused_with_the_round_and_the_machine():
    protocol = Protocol(4)
    x = protocol.input("x")
    protocol.round((x, shift(4)))
    with pytest.raises(ValueError, match=r"round 2, machine 3: .* machines 0 and 1 collide"):
        protocol.round((x, [(0, 3), (1, 3)]))


def test_memory_overflow_is_refused_with_the_round_and_the_machine():
    def gather(words):
        protocol = Protocol(4, words)
        x = protocol.input("x")
        x += protocol.round((x, shift(4)))[0] + protocol.index
        protocol.output(x + sum(protocol.round((x, [(0, 2), (0, 1)]), (x, [(1, 2)]))))
        return protocol

    assert compile_protocol(gather(3)).model.num_layers == 2
    with pytest.raises(ValueError, match=r"round 2, machine 2: .* 1 kept and 2 received"):
        compile_protocol(gather(2))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda p, x: x * x, "not piecewise linear"),
        (lambda p, x: 1 / x, "not piecewise linear"),
        (lambda p, x: x * (x == 0), "only constants can be compared"),
        (lambda p, x: x * (p.index != x), "only constants can be compared"),
        (lambda p, x: x > 0, "only constants can be compared"),
        (lambda p, x: 1 if p.index == 0 else 0, "use if_positive"),
        (lambda p, x: x / (p.index - 1), "division by zero on machine 1"),
        (lambda p, x: x / 0, "division by zero"),
        (lambda p, x: x * Protocol(3).index, "one protocol cannot be used in another"),
        (lambda p, x: (p.output(x * 1e39), compile_protocol(p)), "overflows float32"),
        (lambda p, x: x + np.nan, "finite number"),
        (lambda p, x: 1 if x else 0, "use if_positive"),
        (lambda p, x: x + Protocol(3).input("y"), "one protocol cannot be used in another"),
        (lambda p, x: if_positive(1, x, 2), "needs a word"),
        (lambda p, x: if_positive(x, 1, 0), "test must be a whole number"),
        (lambda p, x: if_positive(p.index / 2, 1, 0), "test must be a whole number"),
        (lambda p, x: if_positive(p.index * 2**24, 1, 0), "test must be a whole number"),
        (lambda p, x: if_positive(p.index, x, 0), "branches need a bound"),
        (lambda p, x: p.input("k", whole=True), "needs a bound"),
        (lambda p, x: p.input("y", bound=-1), "positive number"),
        (lambda p, x: p.constant([1, 2]), "needs 3 values"),
        (lambda p, x: p.round((x, [(0, 3)])), "round 1: there is no machine 3"),
        (lambda p, x: p.round((x, [0, 1, 2])), "round 1: expected .sender, receiver. pairs"),
        (lambda p, x: p.round(x, [(0, 1)]), "must be a tuple"),
        (lambda p, x: compile_protocol(p), "no output"),
        (lambda p, x: compile_protocol(p, error=0), "error=0: must be positive"),
        (lambda p, x: Protocol(0), "machines=0"),
    ],
)
def test_mistakes_in_a_protocol_are_named(mistake, message):
    protocol = Protocol(3)
    with pytest.raises(ValueError, match=message):
        mistake(protocol, protocol.input("x"))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (([0, 10.5], [0, 1]), "input x: 10.5 is beyond its bound, 10"),
        (([0, 1], [0, 0.5]), "input k: 0.5 is not a whole number"),
        (([0, 1, 2], [0, 1]), "got 3 values for 2 machines"),
        (([0, np.inf], [0, 1]), "must be finite"),
        (([0, 1],), r"got 1 inputs, but the protocol has 2 \(x, k\)"),
        ((np.zeros((3, 2)), np.zeros((4, 2))), "do not broadcast"),
    ],
)
def test_inputs_beyond_their_declaration_are_refused(inputs, message):
    protocol = Protocol(2)
    x, k = protocol.input("x", bound=10), protocol.input("k", bound=1, whole=True)
    protocol.output(if_positive(k, x, 0))
    with pytest.raises(ValueError, match=message):
        compile_protocol(protocol)(*inputs)
    with pytest.raises(ValueError, match=message):
        interpret(protocol, *inputs)
