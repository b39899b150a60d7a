import jax
import jax.numpy as jnp
import numpy as np
import pytest

from posjax.errors import InputError
from posjax.training.devices import micro_batches
from posjax.training.experiments import experiment_for
from posjax.training.optimizers import learning_rate_schedule, make_optimizer
from posjax.training.presets import make_config


def paper(**choices):
    return make_config(task="cummin", preset="paper", **choices)


@pytest.mark.parametrize(("model", "count"), [("positional", 84_577), ("standard", 150_273)])
def test_the_paper_preset_has_the_published_size(model, count):
    shapes = experiment_for(paper(model=model)).state_shapes
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes.params)) == count


def test_the_paper_preset_has_the_published_recipe():
    fixed, variable = paper(), paper(variable_length=True)
    assert (fixed.steps, fixed.batch_size, fixed.learning_rate) == (60_030, 1000, 5e-4)
    assert (fixed.optimizer, fixed.clip_norm, fixed.train_samples) == ("adam", 0, 30_000)
    assert (variable.train_samples, variable.batch_size, variable.learning_rate) == (
        500_000,
        2048,
        1e-4,
    )
    assert [paper(n=n).num_layers for n in (1, 2, 7, 8, 32)] == [1, 2, 3, 4, 6]
    assert paper(train_samples=5000).steps == 2001 * 5


def test_the_papers_initial_weights():
    layer = experiment_for(paper(num_layers=1)).initial_state().params["network"]["layer_0"]
    attention = layer["attention"]
    for weights, bound in [
        (attention["query"]["kernel"], (6 / (9 + 36)) ** 0.5),
        (attention["key"]["kernel"], (6 / (9 + 36)) ** 0.5),
        (attention["value"]["kernel"], (6 / 128) ** 0.5),
        (attention["out"]["kernel"], (6 / 128) ** 0.5),
        (layer["hidden_0"]["kernel"], 128**-0.5),
        (layer["hidden_0"]["bias"], 128**-0.5),
        (layer["out"]["kernel"], 64**-0.5),
    ]:
        assert 0.9 * bound < np.abs(weights).max() <= bound
    assert not any(dense["bias"].any() for dense in attention.values())


def test_the_rate_falls_after_51_flat_epochs_down_to_a_floor():
    optimizer = make_optimizer(paper(train_samples=2000, optimizer="sgd"))

    def step(state, _):
        update, state = optimizer.update(jnp.ones(()), state, value=jnp.ones(()))
        return state, -update

    _, rates = jax.lax.scan(step, optimizer.init(jnp.zeros(())), length=2 * 3200)
    at_end_of_epoch = np.asarray(rates)[1::2]
    # The first epoch sets the best loss, and the 52nd is the 51st without a better one.
    np.testing.assert_allclose(at_end_of_epoch[[50, 51, -1]], [5e-4, 4.5e-4, 1e-6], rtol=1e-5)


def test_the_fast_schedule_rises_and_then_falls_to_zero():
    rate = learning_rate_schedule(
        make_config(task="sort", steps=100, warmup_steps=10, learning_rate=1)
    )
    np.testing.assert_allclose(
        [rate(step) for step in (0, 4, 50, 99)], [0.1, 0.5, 0.5, 0.01], rtol=1e-5
    )


def test_weight_decay_shrinks_the_matrices_alone():
    config = paper(optimizer="sgd", schedule="constant", learning_rate=0.5, weight_decay=0.1)
    optimizer, weights = make_optimizer(config), [jnp.full((1, 1), 2.0), jnp.full(1, 2.0)]
    gradients = [0 * weight for weight in weights]
    updates, _ = optimizer.update(gradients, optimizer.init(weights), weights, value=0.0)
    assert [update.item() for update in updates] == pytest.approx([-0.1, 0])


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        (
            {"task": "khop"},
            {"n": 99, "width": 60, "mlp_width": 240, "num_heads": 3, "steps": 100_000}
            | {"batch_size": 64, "adam_b2": 0.95, "weight_decay": 0.1, "train_samples": 50_000},
        ),
        (
            {"task": "mixed_sum"},
            {"layout": "characters", "num_layers": 3, "width": 32, "steps": 2001 * 50}
            | {"plateau_patience": 10, "gate_layers": 0, "unseen_names": True, "use_bias": True},
        ),
        (
            {"task": "mixed_min", "model": "gpt2"},
            {"pretrained": "openai-community/gpt2-large", "steps": 3 * 3125, "batch_size": 16}
            | {"learning_rate": 2e-5, "warmup_steps": 100, "loss_on_prompt": True},
        ),
    ],
)
def test_the_token_tasks_have_the_published_recipes(choices, expected):
    config = make_config(preset="paper", **choices)
    assert {name: getattr(config, name) for name in expected} == expected


def test_only_the_positional_model_drops_its_biases():
    assert not make_config(task="sort").use_bias
    assert make_config(task="sort", model="standard").use_bias
    assert make_config(task="sort", use_bias=True).use_bias
    assert paper().use_bias


@pytest.mark.parametrize("devices", [8, 16, 64])
def test_the_fast_batch_fits_a_pod(devices):
    assert micro_batches(experiment_for(make_config(task="sort")), devices, "tpu") == (
        1,
        128 // devices,
    )


@pytest.mark.parametrize(("devices", "advice"), [(16, 992), (64, 1024)])
def test_the_paper_batch_says_what_to_pass(devices, advice):
    with pytest.raises(InputError, match=f"pass --batch_size={advice}"):
        micro_batches(experiment_for(paper()), devices, "tpu")
