import jax
import numpy as np
import pytest

from posjax.models.slices import map_in_slices


def scaled_sums(_, weights, examples):
    values, lengths = examples
    return weights * values.cumsum(axis=1) + lengths[:, None]


@pytest.mark.parametrize("nodes", [8, 100, 9000])
def test_any_count_gives_each_examples_own_answer_from_one_trace(nodes):
    traces = []

    def function(*arguments):
        traces.append(nodes)
        return scaled_sums(*arguments)

    function = jax.jit(function, static_argnums=0)
    for count in (0, 1, 63, 64, 65, 1000, 4500) if nodes < 9000 else (0, 1, 9):
        values = np.random.default_rng(count).integers(9, size=(count, nodes)).astype(np.float32)
        examples = values, np.arange(count, dtype=np.float32)
        outputs = map_in_slices(function, None, jax.numpy.float32(2), examples, nodes)
        np.testing.assert_array_equal(outputs, scaled_sums(None, 2, examples))
    assert len(traces) == 1


def test_weights_stay_where_the_caller_put_them():
    weights = jax.device_put(np.float32(2), jax.devices()[-1])
    examples = np.ones((3000, 8), np.float32), np.zeros(3000, np.float32)
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        outputs = map_in_slices(scaled_sums, None, weights, examples, 8)
    assert (outputs[:, -1] == 16).all()


def test_an_accelerator_pads_in_proportion_and_compiles_few_programs(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    traced, computed = [], []

    def function(_, weights, examples):
        traced.append(examples[0].size)
        jax.debug.callback(lambda values: computed.append(values.size), examples[0])
        return scaled_sums(None, weights, examples)

    for count in (1, 2, 64, 65, 200, 257, 1000, 1025, 5000, 8192, 9000):
        examples = np.ones((count, 8), np.float32), np.arange(count, dtype=np.float32)
        computed.clear()
        outputs = map_in_slices(function, None, jax.numpy.float32(2), examples, 8)
        np.testing.assert_array_equal(outputs, scaled_sums(None, 2, examples))
        jax.effects_barrier()
        assert 8 * count <= sum(computed) <= max(512, 4 * 8 * count)
    assert sorted(set(traced)) == [512, 2048, 8192, 32_768, 65_536]
