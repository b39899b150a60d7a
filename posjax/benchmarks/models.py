"""Benchmarks the training step and inference of whole models, against PyTorch."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from posjax.benchmarks.timing import HAS_TORCH, matmul_flops, matmul_probe, median_seconds
from posjax.config.process import Options
from posjax.models.base import Model
from posjax.predictor import Predictor
from posjax.storage.saved import Origin
from posjax.training.dispatch import Dispatcher
from posjax.training.preparation.resolve import Request
from posjax.training.preparation.setup import prepare
from posjax.training.run import Run
from posjax.training.step import Trainer

_FOLDED, _PLAIN = "posjax", "posjax, unfolded"


def time_step(model: str, n: int, batch_size: int, rounds: int) -> list[list[str]]:
    """Times a training step of the paper's model in each implementation.

    Each row holds the implementation, the ms per step, the speed-up over the faster PyTorch
    version, and the FLOP rate as a fraction of the rate of a large matrix product.
    """
    run = _paper_run(model, n, batch_size)
    steps = max(2, 80 // n) if jax.default_backend() == "cpu" else 100
    batch = run.data[0].train.rows(slice(batch_size))
    unfolded = dataclasses.replace(run.objective, model=_unfolded(run.objective.model))

    calls, flops = {}, {}
    for name, objective in {_FOLDED: run.objective, _PLAIN: unfolded}.items():
        calls[name] = _advancing(run, steps, trainer=Trainer(objective))
        weights = jax.eval_shape(objective.model.fold, objective.model.param_shapes())
        flops[name] = matmul_flops(jax.grad(objective.loss), weights, batch, None)
    if HAS_TORCH:
        from posjax.benchmarks.torch_baselines import training_steps

        calls |= training_steps(run.config.values, batch, steps)
    probe, probe_flops = matmul_probe()
    seconds = median_seconds({**calls, "probe": probe}, rounds)
    rate = probe_flops / seconds.pop("probe")

    seconds = {name: total / steps for name, total in seconds.items()}
    shares = (flops.get(name, flops[_PLAIN]) / time / rate for name, time in seconds.items())
    return [
        [*row, f"{share:.0%} of {rate / 1e9:,.0f} GFLOP/s"]
        for row, share in zip(_rows(seconds), shares, strict=True)
    ]


def time_inference(model: str, n: int, batch_size: int, rounds: int) -> list[list[str]]:
    """Times inference with the paper's model, including the copy of its outputs to NumPy.

    Each row holds the implementation, the ms per batch, and the speed-up over the faster PyTorch
    version.
    """
    run = _paper_run(model, n, batch_size)
    network = run.objective.model
    predictor = Predictor(network, network.init(jax.random.key(0)), Origin(run.config.stored, []))
    lists = run.data[0].train.inputs[:batch_size]
    plain = jax.jit(_unfolded(network).module.apply)
    calls: dict[str, Callable[[], object]] = {
        _FOLDED: lambda: predictor(lists),
        _PLAIN: lambda: jax.device_get(plain(predictor.variables, lists)),
    }
    if HAS_TORCH:
        from posjax.benchmarks.torch_baselines import inferences

        calls |= inferences(run.config.values, lists)
    return _rows(median_seconds(calls, rounds, repeats=10))


def time_data_sizes(rounds: int) -> list[list[str]]:
    """Measures how the cost of training depends on the size of the training set.

    Each row holds the number of training samples, the seconds to set up the run, the size of the
    data in MB, and the ms per step.
    """
    steps = Options().log_every

    def set_up(samples: int) -> tuple[Callable[[], object], int]:
        run = _prepared(preset="fast", train_samples=samples)
        return _advancing(run, steps), sum(array.nbytes for array in jax.tree.leaves(run.data))

    built = {samples: set_up(samples) for samples in (30_000, 300_000)}
    set_up_seconds = median_seconds({m: functools.partial(set_up, m) for m in built}, rounds)
    runs = {samples: advance for samples, (advance, _) in built.items()}
    seconds = median_seconds(runs, rounds)
    return [
        [
            f"{m:,}",
            f"{set_up_seconds[m]:.2f}",
            f"{size / 1e6:.1f}",
            f"{1e3 * seconds[m] / steps:.2f}",
        ]
        for m, (_, size) in built.items()
    ]


def time_seeds(rounds: int) -> list[list[str]]:
    """Times a training step with different numbers of seeds and devices.

    Each row holds the number of seeds, the number of devices, the ms per step, and that time
    divided by the time for one seed on one device.
    """
    steps, devices = Options().log_every, jax.devices()
    calls = {}
    for seeds, count in dict.fromkeys([(1, 1), (1, len(devices)), (len(devices), len(devices))]):
        run = _prepared(preset="fast", num_seeds=seeds)
        calls[seeds, count] = _advancing(run, steps, devices[:count])
    seconds = median_seconds(calls, rounds)
    return [
        [*map(str, case), f"{1e3 * time / steps:.2f}", f"{time / seconds[1, 1]:.2f}"]
        for case, time in seconds.items()
    ]


def _prepared(**choices: object) -> Run:
    return prepare(Request.of({"task": "cummin", **choices}, Options()), Options())


def _paper_run(model: str, n: int, batch_size: int) -> Run:
    """Prepares a run of the paper's model.

    The validation set has only one list, because the PyTorch baseline does not validate at all.
    """
    sizes = {"batch_size": batch_size, "train_samples": 30 * batch_size, "eval_samples": 1}
    return _prepared(preset="paper", model=model, n=n, **sizes)


def _unfolded(model: Model) -> Model:
    """Returns the same model, but with each weight matrix applied to the batch separately.

    By default the model is *folded*: it first multiplies adjacent weight matrices together.
    """
    module: Any = model.module
    return Model(
        module.clone(network=module.network.clone(folded=False)), model.spec, model.footprint
    )


def _advancing(
    run: Run,
    steps: int,
    devices: Sequence[jax.Device] | None = None,
    trainer: Trainer | None = None,
) -> Callable[[], object]:
    """Returns a function that takes the next `steps` training steps each time it is called."""
    trainer = trainer or run.trainer
    dispatcher = Dispatcher(trainer, run.replicas(), run.initial_state(), steps, devices)
    first_steps = itertools.count(0, steps)
    return lambda: dispatcher.advance(next(first_steps), steps)


def _rows(seconds: dict[str, float]) -> list[list[str]]:
    best = min((time for name, time in seconds.items() if "PyTorch" in name), default=None)
    return [
        [name, f"{1e3 * time:.2f}", "-" if best is None else f"{best / time:.2f}"]
        for name, time in seconds.items()
    ]
