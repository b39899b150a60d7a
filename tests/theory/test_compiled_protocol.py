"""A compiled protocol as a predictor, and the limits on sizes."""

import json

import jax
import numpy as np
import pytest

import posjax
from posjax import theory
from posjax.cli.main import main
from posjax.theory import Protocol, compile_protocol

X, K = np.array([3.0, -1.0, 5.0]), np.array([1, 0, 2])
EXPECTED = [[3, -0.5, 5 / 3], [0.3, 0.3, -0.1]]


@pytest.fixture(scope="module")
def compiled():
    protocol = Protocol(3)
    x, k = protocol.input("x", bound=1e30 / 4), protocol.input("k", bound=5, whole=True)
    protocol.flag(-k, "is negative")
    (left,) = protocol.round((x, [(0, 0), (0, 1), (1, 2)]))
    protocol.output(x / (protocol.index + 1), theory.minimum(left, 10 * k + 3) / 10)
    compiled = compile_protocol(protocol)
    protocol.output(x)  # This must not affect what was already compiled.
    return compiled


def test_it_is_saved_and_loaded_with_its_checks(compiled, tmp_path):
    compiled.save(tmp_path)
    loaded = posjax.load(tmp_path)
    assert isinstance(loaded, posjax.Predictor)
    assert (loaded.model, loaded.temperature, loaded.error) == (compiled.model, 400, 0)
    np.testing.assert_array_equal(loaded.encode(X, K)[0], compiled.encode(X, K)[0])
    assert isinstance(loaded(X, K), tuple)
    # Float32 weights alone could not represent a third or a tenth precisely enough.
    with jax.enable_x64(True):
        np.testing.assert_allclose(loaded(X, K), EXPECTED, rtol=1e-13)
    with pytest.raises(ValueError, match=r"round 0, machine 1: is negative .at index 1 of"):
        loaded(X, [K, [0, -1, 0]])
    with pytest.raises(ValueError, match=r"input k: 6\.0 is beyond its bound, 5"):
        loaded(X, [6, 0, 0])
    with pytest.raises(ValueError, match=r"input k: 0\.5 is not a whole number"):
        loaded(X, [0.5, 0, 0])
    np.testing.assert_allclose(loaded([1e29, 0, 0], K), [[1e29, 0, 0], [1.3, 0.3, 0]], rtol=1e-6)

    config = json.loads((tmp_path / "config.json").read_text())
    del config["of"]["protocol"]["words"][-1]["of"]
    del config["digest"]  # The first release wrote none.
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"damaged .it does not fit config\.json"):
        posjax.load(tmp_path)


def test_it_runs_under_jit_where_what_it_refuses_is_nan(compiled):
    ks = np.array([K, [0, -1, 0], [6, 0, 0]])
    outputs = np.array(jax.jit(compiled)(X, ks))
    np.testing.assert_allclose(outputs[:, 0], EXPECTED, rtol=1e-5)
    assert np.isnan(outputs[:, 1:]).all()
    gradient = jax.jit(jax.grad(lambda x: compiled(x, K)[0].sum()))(X)
    np.testing.assert_allclose(gradient, [1, 1 / 2, 1 / 3], rtol=1e-5)


def test_it_is_exported_with_its_outputs_stacked(compiled):
    outputs = compiled.export(platforms=["cpu"]).call(np.float32([X]), np.float32([K]))
    np.testing.assert_allclose(outputs[0].T, EXPECTED, rtol=1e-5)


def test_its_attention_is_drawn(compiled):
    weights = compiled.attention(X, K)
    assert weights[1, 0].argmax(axis=-1).tolist() == [0, 0, 1, 3]
    np.testing.assert_array_equal(compiled.plot().axes[1].images[0].get_array(), weights[1, 0])


def test_the_command_applies_a_saved_one(tmp_path, capsys):
    protocol = Protocol(2)
    x = protocol.input("x")
    protocol.output(x + 1, -x)
    compile_protocol(protocol).save(tmp_path)
    assert main(["predict", f"--workdir={tmp_path}", "--values=1,2"]) == 0
    assert capsys.readouterr().out == "2,3\n-1,-2\n"


def identity(machines, rounds=0):
    protocol = Protocol(machines, words=1)
    protocol.output(protocol.input("x"))
    for _ in range(rounds):
        protocol.round()
    return protocol


def self_routed(machines, messages=1, capacity=None):
    protocol = Protocol(machines)
    theory.self_route(protocol, *[(protocol.index, 1)] * messages, capacity=capacity)


@pytest.mark.parametrize(
    ("too_large", "message"),
    [
        (lambda: theory.list_ranking(10**6), "n=1000000: must be at most 512"),
        (lambda: Protocol(10**12), "machines=1000000000000: must be at most 16,777,216"),
        (lambda: compile_protocol(identity(10**6)), "weights of attention, .* 2,147,483,648"),
        (lambda: compile_protocol(identity(2, 10**5)), "hidden layers or more, .* 16,384"),
        (lambda: self_routed(10**6), "1,000,000 wires, .* limit is 131,072"),
        (lambda: self_routed(2, capacity=10**6), "capacity=1000000: must be at most 1,024"),
        (lambda: self_routed(2, messages=2000), "2,000 messages .* limit is 1,024"),
        (lambda: theory.benes_route(Protocol(10**7), 1), "limit is 1,048,576"),
        (lambda: theory.benes_settings(np.arange(2**21)), "limit is 1,048,576"),
    ],
)
def test_a_size_past_its_limit_is_refused_at_once(too_large, message):
    with pytest.raises(ValueError, match=message):
        too_large()


def test_a_protocol_with_the_same_weights_and_another_bound_is_another_predictor(tmp_path):
    def bounded(bound):
        protocol = posjax.theory.Protocol(2)
        protocol.output(2 * protocol.input("x", bound=bound))
        return posjax.theory.compile_protocol(protocol)

    for _ in range(2):
        bounded(5).save(tmp_path)
    with pytest.raises(ValueError, match="pass overwrite=True"):
        bounded(50).save(tmp_path)
