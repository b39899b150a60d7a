import jax
import jax.numpy as jnp
import numpy as np
import pytest

from posjax.optim.recipe import learning_rate_schedule
from posjax.training.restarts import trainers_of
from support import config_of, training_of


def paper(**choices):
    return trainers_of(*training_of("cummin", preset="paper", **choices))[0]


@pytest.mark.parametrize(("model", "count"), [("positional", 84_577), ("standard", 150_273)])
def test_the_paper_preset_has_the_published_size(model, count):
    shapes = paper(model=model).state_shapes
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes.params)) == count


def test_the_paper_preset_has_the_published_recipe():
    def values(*names, **choices):
        return [config_of("cummin", preset="paper", **choices).values[name] for name in names]

    sizes = "train_samples", "batch_size", "learning_rate"
    assert values(*sizes, "steps") == [30_000, 1000, 5e-4, 60_030]
    assert values("optimizer", "clip_norm") == ["adam", 0]
    assert values(*sizes, variable_length=True) == [500_000, 2048, 1e-4]
    assert [values("num_layers", n=n)[0] for n in (1, 2, 7, 8, 32)] == [1, 2, 3, 4, 6]
    assert values("steps", train_samples=5000) == [2001 * 5]


def test_the_papers_initial_weights():
    layer = paper(num_layers=1).objective.model.init(jax.random.key(0))["network"]["layer_0"]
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
    optimizer = paper(train_samples=2000, optimizer="sgd").optimizer(5e-4)

    def step(state, _):
        update, state = optimizer.update(jnp.ones(()), state, value=jnp.ones(()))
        return state, -update

    _, rates = jax.lax.scan(step, optimizer.init(jnp.zeros(())), length=2 * 3200)
    at_end_of_epoch = np.asarray(rates)[1::2]
    # The first epoch sets the best loss, so the 52nd is the 51st without improvement.
    np.testing.assert_allclose(at_end_of_epoch[[50, 51, -1]], [5e-4, 4.5e-4, 1e-6], rtol=1e-5)


def test_the_fast_schedule_rises_and_then_falls_to_zero():
    rate = learning_rate_schedule(
        config_of("sort", preset="fast", steps=100, warmup_steps=10).recipe, 1
    )
    np.testing.assert_allclose(
        [rate(step) for step in (0, 4, 50, 99)], [0.1, 0.5, 0.5, 0.01], rtol=1e-5
    )


def test_weight_decay_shrinks_the_matrices_alone():
    optimizer = paper(optimizer="sgd", schedule="constant", weight_decay=0.1).optimizer(0.5)
    weights = [jnp.full((1, 1), 2.0), jnp.full(1, 2.0)]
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
    config = config_of(preset="paper", **choices)
    assert {name: config.values[name] for name in expected} == expected


@pytest.mark.parametrize("task", ["khop", "mixed_min"])
def test_symbols_get_random_codes_except_in_the_papers_setting(task):
    assert config_of(task).task.random_codes
    assert not config_of(task, preset="paper").task.random_codes
