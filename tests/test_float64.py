"""A program for a TPU has float64 only where the user passed it, as a TPU only emulates that type.

Each computation is lowered for a TPU with float32 inputs, and is neither compiled nor run.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from algorithms.built_by_hand import KADANE, holding, on_numbers, with_scan
from graphs.graphs_by_hand import predictor_of

import posjax
from posjax import theory
from posjax.algorithms.family import Evidence, SearchProblem
from posjax.algorithms.registry import FAMILIES, family_named
from posjax.layers.looped.wiring import MIRROR, SAME
from posjax.predictor import Predictor, parts_of
from posjax.storage.saved import Origin
from posjax.trees import random_like
from support import config_of, objective_of, random_normal, request_of

X, P, HEADS = random_normal(0, 2, 4, 2), np.eye(4, dtype=np.float32), random_normal(1, 4, 2, 3)
SYMBOLS, BITS = np.int32([[0, 1, 1, 0]]), random_normal(2, 2, 2, 2)
FEW = {"train_samples": 256, "eval_samples": 4, "lengths": ()}


def float64_in(text):
    """Returns the lines of a lowered program that use float64.

    Where x64 is enabled, JAX holds Python's own floats as float64 scalars until they meet an array.
    Those are constants, which XLA converts as it compiles.
    """
    pattern = r"xf64>" if jax.config.jax_enable_x64 else r"f64>"
    return [line.strip()[:150] for line in text.splitlines() if re.search(pattern, line)]


def lowered(function, *arguments):
    """Returns the text of the function and of its gradient, for a TPU."""

    def with_gradient(*arguments):
        outputs, pull_back = jax.vjp(function, *arguments)
        is_real = all(leaf.dtype.kind == "f" for leaf in jax.tree.leaves(outputs))
        return outputs, pull_back(outputs) if is_real else None

    return jax.jit(with_gradient).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()


def assert_no_float64(function, *arguments):
    """Enables x64, or JAX itself would round any float64 away."""
    with jax.enable_x64():
        found = float64_in(lowered(function, *arguments))
    assert not found, "\n".join(found)


def test_float64_that_the_user_passes_is_found():
    with jax.enable_x64():
        assert float64_in(lowered(posjax.positional_attention, *[np.float64(HEADS)] * 3))


MODULES = {
    "AutomatonScan": (posjax.AutomatonScan(2, 2), SYMBOLS),
    "BitwiseAttention": (posjax.BitwiseAttention(num_heads=2), X),
    "LearnedPositions": (posjax.LearnedPositions(4, features=2),),
    "LoopedTransformer": (posjax.LoopedTransformer(), X),
    "PairNetwork": (posjax.PairNetwork(), P),
    "PartnerTransformer": (posjax.PartnerTransformer(inner_loop=True), X),
    "PositionalAttention": (posjax.PositionalAttention(num_heads=2), X, P),
    "PositionalTransformer": (posjax.PositionalTransformer(num_layers=2), X, P),
    "SemiringScan": (posjax.SemiringScan(registers=2, out_features=1), X),
    "TransformerBlock": (posjax.TransformerBlock(), X, P),
}


def soap_step(params):
    optimizer = posjax.soap(0.1)
    return optimizer.update(jax.lax.stop_gradient(params), optimizer.init(params), params)[0]


FUNCTIONS = {
    "bitwise_attention": (functools.partial(posjax.bitwise_attention, level=1), BITS, BITS, HEADS),
    "positional_attention": (
        functools.partial(posjax.positional_attention, is_causal=True),
        *[HEADS] * 3,
    ),
    "positional_attention_weights": (posjax.positional_attention_weights, HEADS, HEADS),
    "soap": (soap_step, {"kernel": P}),
}
ENCODINGS = ["binary_positions", "one_hot_positions", "sinusoidal_positions"]
# These compute on the host, or return what is lowered below. Training never enables x64.
OTHER_NAMES = {"Predictor", "Task", "fit", "from_torch", "load", "scale_equivariant"}
OTHER_NAMES |= {"report", "report_figures", "sweep", "nnx", "theory", "__version__"}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODULES)
def test_a_module(name):
    module, *inputs = MODULES[name]
    assert_no_float64(
        module.apply, jax.eval_shape(module.init, jax.random.key(0), *inputs), *inputs
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function(name):
    assert_no_float64(*FUNCTIONS[name])


@pytest.mark.parametrize("name", ENCODINGS)
def test_an_encoding(name):
    """It takes no array, so it has JAX's default type, which is float64 if x64 is enabled."""
    assert float64_in(lowered(functools.partial(getattr(posjax, name), 4))) == []


def proposed(family_name, task, **choices):
    """Returns a predictor that holds the first candidate of the family's stages with no descent."""
    request = request_of(task, model="looped", **FEW, **choices)
    config = request.resolve()
    settled = request.task.with_settings(config.values)
    stages = family_named(family_name).stages(SearchProblem(settled, config.model, config.recipe))
    evidence = Evidence(0, *settled.splits(0)[:2], settled)
    candidates = (
        candidate
        for stage in stages
        if stage.descent is None
        for candidate in stage.candidates(evidence, ())
    )
    return holding(task, next(candidates), **FEW, **choices)


def few_values(rng, count, n):
    return rng.integers(-1, 2, (count, n))


TANK = theory.Fold(lambda level, x: min(max(level + x, 0), 2), start=0)
GATED = theory.Fold(lambda h, x: (1 - x[1]) * h + x[1] * x[0], start=0, in_features=2)
RECORDS = posjax.Task.from_function(
    lambda x: np.cumsum(x == np.minimum.accumulate(x)), sampler=few_values
)
LEARNED = {
    "recurrences": lambda: with_scan("maxsubarray", KADANE),
    "automata": lambda: proposed("automata", "parity"),
    "clamps": lambda: proposed("clamps", TANK),
    "weighted": lambda: proposed("weighted", GATED),
    "statistics": lambda: proposed("statistics", np.var),
    "alphabets": lambda: proposed("alphabets", RECORDS),
    "quantiles": lambda: proposed("quantiles", "cummedian"),
    "networks": lambda: on_numbers([MIRROR, SAME], (0, 0, -1), (-1, 1, 1), task="sort"),
    "paths": lambda: predictor_of("shortest_paths"),
    "tables": lambda: proposed("tables", "dtw"),
}


@functools.cache
def learned(family_name):
    return LEARNED[family_name]()


def inputs_of(predictor):
    """Returns the arguments of one call: a batch, or two for a model of pairs."""
    example = parts_of(predictor)[0].spec.example()
    arrays = example[:2] if isinstance(example, tuple) else [example]
    return [np.asarray(jnp.asarray(array)) for array in arrays]


def test_nothing_public_is_left_out():
    assert {*MODULES, *FUNCTIONS, *ENCODINGS, *OTHER_NAMES} == set(posjax.__all__)
    assert LEARNED.keys() == {family.name for family in FAMILIES}


@pytest.mark.slow
@pytest.mark.parametrize("family_name", LEARNED)
def test_a_learned_algorithm_and_its_predictor(family_name):
    predictor = learned(family_name)
    inputs = inputs_of(predictor)
    assert_no_float64(theory.extract(predictor), *inputs)
    assert_no_float64(lambda *x: predictor(x if len(x) > 1 else x[0]), *inputs)


def untrained(task, **choices):
    model, config = objective_of(task, **choices).model, config_of(task, **choices)
    return Predictor(model, random_like(model.param_shapes()), Origin(config.stored, []))


def compiled_protocol():
    protocol = theory.Protocol(2)
    protocol.output(protocol.input("x") / 3 + protocol.index)
    return theory.compile_protocol(protocol)


TABLE = 50 + 10 * np.float64(random_normal(3, 40, 3))
PREDICTORS = {
    "positional": lambda: untrained("sort", n=3, num_layers=1),
    "standard": lambda: untrained("sort", n=3, num_layers=1, model="standard"),
    "rope": lambda: untrained("sort", n=3, num_layers=1, model="rope"),
    "scaled arrays": lambda: untrained((TABLE, TABLE.sum(axis=1)), num_layers=1),
    "classes": lambda: untrained((TABLE, TABLE[:, 0] > 50), num_layers=1),
    "graphs": lambda: untrained("shortest_paths", n=3, num_layers=1),
    "exact": lambda: theory.exact_model("sort", 2),
    "list ranking": lambda: theory.list_ranking(2),
    "protocol": compiled_protocol,
}


@functools.cache
def predictor_named(name):
    return PREDICTORS[name]()


@pytest.mark.slow
@pytest.mark.parametrize("name", PREDICTORS)
def test_a_predictor(name):
    predictor = predictor_named(name)
    n = parts_of(predictor)[0].spec.n
    assert_no_float64(predictor, np.ones((2, n, n) if name == "graphs" else (2, n), np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*PREDICTORS, *sorted(LEARNED.keys() - {"tables"})])
def test_an_exported_program(name):
    predictor = predictor_named(name) if name in PREDICTORS else learned(name)
    assert float64_in(predictor.export(platforms=["tpu"]).mlir_module()) == []


def test_a_table_computes_on_the_cpu_if_it_needs_float64(monkeypatch):
    """The last CPU device stands in for an accelerator, which would be JAX's default device."""
    median, outputs = theory.extract(learned("quantiles")), []
    of_prefixes = median.module.of_prefixes

    def recorded(lists):
        outputs.append(of_prefixes(lists))
        return outputs[-1]

    monkeypatch.setattr(median.module, "of_prefixes", recorded)
    with jax.default_device(accelerator := jax.devices()[-1]):
        assert median([0.1, 0.7]).tolist() == [0.1, pytest.approx(0.4, rel=1e-12)]
    assert outputs[0].dtype == np.float64
    assert outputs[0].devices() != {accelerator}
