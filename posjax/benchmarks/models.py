"""Whole models against PyTorch: the training step, and inference."""

import dataclasses
import functools
import importlib.util
import itertools
from collections.abc import Callable

import jax

from posjax.benchmarks.timing import matmul_flops, matmul_probe, median_seconds
from posjax.config.process import Options
from posjax.models.base import Model
from posjax.predictor import Predictor
from posjax.storage.saved import Origin
from posjax.tasks.examples import Splits
from posjax.training.job import Job
from posjax.training.setup import prepare
from posjax.training.step import Dispatcher
from posjax.trees import unstack

HAS_TORCH = importlib.util.find_spec("torch") is not None
_FOLDED, _PLAIN = "posjax", "posjax, unfolded"
_CALLS = 10  # In a turn, since the last contender's idle threads still spin through the first.


def time_step(model: str, n: int, batch_size: int, rounds: int) -> list[list[str]]:
    """Rows of: contender, ms a step, speed over PyTorch's best, share of the matmul rate."""
    folded, data = _paper_job(model, n, batch_size)
    steps = max(2, 80 // n) if jax.default_backend() == "cpu" else 100
    state = folded.initial_state()
    batch = data[0].train.rows(slice(batch_size))

    contenders, flops = {}, {}
    for name, job in {_FOLDED: folded, _PLAIN: _unfolded(folded)}.items():
        dispatcher = Dispatcher(job, job.members(data), state, steps)  # As a run makes it.
        contenders[name] = _advancing(dispatcher, steps)
        weights = jax.eval_shape(job.model.fold, unstack(state.params, 0))
        flops[name] = matmul_flops(jax.grad(job.objective.loss), weights, batch, None)
    if HAS_TORCH:
        from posjax.benchmarks.torch_baselines import training_contenders

        contenders |= training_contenders(folded.config.stored, batch, steps)
    probe, probe_flops = matmul_probe()
    seconds = median_seconds({**contenders, "probe": probe}, rounds)
    rate = probe_flops / seconds.pop("probe")

    seconds = {name: total / steps for name, total in seconds.items()}
    shares = (flops.get(name, flops[_PLAIN]) / time / rate for name, time in seconds.items())
    return [
        [*row, f"{share:.0%} of {rate / 1e9:,.0f} GFLOP/s"]
        for row, share in zip(_rows(seconds), shares, strict=True)
    ]


def time_inference(model: str, n: int, batch_size: int, rounds: int) -> list[list[str]]:
    """Rows of: contender, ms a batch, speed over PyTorch's best. NumPy in, NumPy out."""
    job, data = _paper_job(model, n, batch_size)
    predictor = Predictor(job.model, job.model.init(jax.random.key(0)), Origin({}, []))
    lists = data[0].train.inputs[:batch_size]
    plain = jax.jit(_unfolded(job).model.module.apply)
    contenders: dict[str, Callable[[], object]] = {
        _FOLDED: lambda: predictor(lists),
        _PLAIN: lambda: jax.device_get(plain(predictor.variables, lists)),
    }
    if HAS_TORCH:
        from posjax.benchmarks.torch_baselines import inference_contenders

        contenders |= inference_contenders(job.config.stored, lists)
    turns = {name: functools.partial(_repeat, call) for name, call in contenders.items()}
    return _rows({name: time / _CALLS for name, time in median_seconds(turns, rounds).items()})


def time_data_sizes(rounds: int) -> list[list[str]]:
    """Rows of: training samples, set-up seconds, data MB, ms a step. Of the `fast` recipe."""
    steps = Options().log_every
    job, _ = prepare({"task": "cummin"}, Options())
    state = job.initial_state()

    def set_up(samples: int) -> tuple[Dispatcher, int]:
        job, data = prepare({"task": "cummin", "train_samples": samples}, Options())
        size = sum(array.nbytes for array in jax.tree.leaves(data))
        return Dispatcher(job, job.members(data), state, steps), size

    built = {samples: set_up(samples) for samples in (30_000, 300_000)}
    set_up_seconds = median_seconds({m: functools.partial(set_up, m) for m in built}, rounds)
    runs = {m: _advancing(dispatcher, steps) for m, (dispatcher, _) in built.items()}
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
    """Rows of: seeds, devices, ms a step, time over the first row's. Of the `fast` recipe."""
    steps, devices = Options().log_every, jax.devices()
    contenders = {}
    for seeds, count in dict.fromkeys([(1, 1), (1, len(devices)), (len(devices), len(devices))]):
        job, data = prepare({"task": "cummin", "num_seeds": seeds}, Options())
        dispatcher = Dispatcher(job, job.members(data), job.initial_state(), steps, devices[:count])
        contenders[seeds, count] = _advancing(dispatcher, steps)
    seconds = median_seconds(contenders, rounds)
    return [
        [*map(str, case), f"{1e3 * time / steps:.2f}", f"{time / seconds[1, 1]:.2f}"]
        for case, time in seconds.items()
    ]


def _paper_job(model: str, n: int, batch_size: int) -> tuple[Job, list[Splits]]:
    choices = {"task": "cummin", "preset": "paper", "model": model, "n": n}
    sizes = {"batch_size": batch_size, "train_samples": 30 * batch_size}
    return prepare(choices | sizes, Options())


def _unfolded(job: Job) -> Job:
    """The same job through the module's plain formula."""
    module = job.model.module
    unfolded = module.clone(network=module.network.clone(folded=False))
    plain = Model(unfolded, job.model.spec, job.model.footprint)
    kind = job.config.kind._replace(build=lambda _: plain)
    return Job(dataclasses.replace(job.config, kind=kind))


def _advancing(dispatcher: Dispatcher, steps: int) -> Callable[[], object]:
    first_steps = itertools.count(0, steps)
    return lambda: dispatcher.advance(next(first_steps), steps)


def _repeat(call: Callable[[], object]) -> None:
    for _ in range(_CALLS):
        call()


def _rows(seconds: dict[str, float]) -> list[list[str]]:
    best = min((time for name, time in seconds.items() if "PyTorch" in name), default=None)
    return [
        [name, f"{1e3 * time:.2f}", "-" if best is None else f"{best / time:.2f}"]
        for name, time in seconds.items()
    ]
