"""The script of one of two hosts. It makes several runs, and prints their outcomes as JSON."""

import collections
import contextlib
import io
import json
import pathlib
import re
import shutil
import signal
import sys
import threading
from unittest import mock

import flax.linen as nn
import jax
from jax.experimental import multihost_utils

import posjax
from posjax.cli.main import main
from posjax.config.process import Cluster
from posjax.distributed import agreement, hosts
from posjax.storage.folder import RunFolder
from posjax.training import dispatch
from posjax.trees import checksum
from support import TINY, TINY_CHOICES

SGD = TINY_CHOICES | {"optimizer": "sgd", "learning_rate": 0.1, "steps": 20}
SEEDS = TINY_CHOICES | {"num_seeds": 3, "log_every": 10, "checkpoint_every": 40}
# Eight seeds on four devices, of a model whose state far outweighs the data.
WIDE = {"task": "cummin", "n": 3, "optimizer": "adam", "steps": 4, "batch_size": 4, "scales": [1]}
WIDE |= {"train_samples": 16, "eval_samples": 4, "progress": False}
WIDTH, PIECE_BYTES = 256, 2**19
MOVES_ARRAYS = re.compile("posjax/(training|distributed|trees)|multihost_utils")


class Wide(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(nn.Dense(WIDTH)(nn.Dense(WIDTH)(x)))


def outcome(**choices):
    try:
        predictor = posjax.fit(**choices, progress=False)
    except (Exception, KeyboardInterrupt) as error:
        return f"{type(error).__name__}: {error}"
    return [checksum(predictor.variables), predictor.history, predictor.results["metrics"]]


def printed_by(*command):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return main(command), printed.getvalue()


@contextlib.contextmanager
def replaced(owner, name, wrapper):
    real = getattr(owner, name)
    setattr(owner, name, lambda *arguments: wrapper(real, *arguments))
    yield
    setattr(owner, name, real)


def traffic(folder):
    """Returns the dispatches after which the host read the state, and the bytes sent after each."""
    touched, sent = set(), [0]

    @jax.tree_util.register_pytree_node_class
    class Sealed:
        def __init__(self, state):
            self.state = state

        def tree_flatten(self):
            touched.add(len(sent) - 1)
            return [self.state], None

        @classmethod
        def tree_unflatten(cls, _, children):
            return children[0]

    def sealing(make_program, *arguments):
        program = make_program(*arguments)

        def sealed(state, *inputs):
            sent.append(0)
            state, scores = program(getattr(state, "state", state), *inputs)
            return Sealed(state), scores

        return sealed

    def counting(send, tree):
        sent[-1] += sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
        return send(tree)

    with (
        replaced(dispatch, "make_program", sealing),
        replaced(multihost_utils, "process_allgather", counting),
        replaced(multihost_utils, "broadcast_one_to_all", counting),
    ):
        return outcome(**SEEDS, workdir=folder / "seeds"), sorted(touched), sent


def stopped_and_resumed(folder):
    def signalling(advance, dispatcher, first_steps, num_steps):
        if first_steps[0] == 20 and not hosts.is_process_zero():
            signal.raise_signal(signal.SIGTERM)
        return advance(dispatcher, first_steps, num_steps)

    with replaced(dispatch.Dispatcher, "advance", signalling):
        stopped = outcome(**SEEDS, workdir=folder / "stopped")
    hosts.on_process_zero(shutil.copytree, folder / "stopped", folder / "moved")
    return stopped, outcome(**SEEDS, workdir=folder / "stopped")


def failed_write(folder):
    with replaced(RunFolder, "write_results", lambda *_: open(folder)):
        return outcome(**SGD, workdir=folder / "unwritten")


def bytes_by_device():
    """CPU devices keep no statistics, so this adds up the buffers of JAX's live arrays."""
    buffers = {}  # Several arrays may share one.
    for array in jax.live_arrays():
        # Not `addressable_shards`, which makes a reference cycle and so keeps the array alive.
        count = len(array.sharding.addressable_devices)
        with contextlib.suppress(RuntimeError):  # Another thread has just donated it.
            for shard in map(array.addressable_data, range(count)) if count > 1 else [array]:
                buffers[*shard.devices(), shard.unsafe_buffer_pointer()] = shard.nbytes
    totals = collections.Counter()
    for (device, _), size in buffers.items():
        totals[device] += size
    return totals


def peak_bytes(action, **choices):
    """The most that each of this host's devices held, whenever code that moves arrays returned."""
    peaks = collections.Counter()

    def on_call(frame, *_):
        code = frame.f_code
        if code.co_name.isidentifier() and MOVES_ARRAYS.search(code.co_filename):
            frame.f_trace_lines = False
            return on_return
        return None

    def on_return(*_):
        nonlocal peaks
        peaks |= bytes_by_device()

    with mock.patch.object(agreement, "_MAX_DEVICE_BYTES", PIECE_BYTES):
        sys.settrace(on_call)
        threading.settrace(on_call)
        action(model=Wide(), **WIDE, **choices)
        sys.settrace(None)
        threading.settrace(None)
    return [peaks[device] for device in jax.local_devices()]


def memory(folder):
    return {
        "run": peak_bytes(posjax.fit, num_seeds=8),
        "trials": peak_bytes(posjax.fit, num_seeds=8, trials=1),
        "sweep": peak_bytes(posjax.sweep, grid={}, seeds=range(4), workdir=folder),
    }


def cache(folder):
    """Compiles one more program, and says where it may be kept."""
    agreement.from_all("a longer message than any before" * 100)
    return jax.config.values["jax_compilation_cache_dir"]


def plain(folder):
    host = jax.process_index()
    return {
        "cache": cache(folder),
        "one seed": outcome(**SGD, workdir=folder / "one"),
        "traffic": traffic(folder),
        "stopped": stopped_and_resumed(folder),
        "failed write": failed_write(folder),
        "other tasks": outcome(**SGD | {"task": ["cumsum", "cummin"][host]}, workdir=folder / "no"),
        "other disks": outcome(**SGD, workdir=folder / ["no", "one"][host]),
    }


def search(folder):
    return outcome(**json.loads((folder / "choices.json").read_text()), workdir=folder / "pod")


def commands(folder):
    sweep = ["--tasks=cummin", "--seeds=0,1,2,3,4", "--grid=learning_rate=0.01,1e20", *TINY[1:]]
    return {
        "run": printed_by("run", *TINY, f"--workdir={folder / 'run'}"),
        "check": printed_by("check", "--expect_devices=4", f"--workdir={folder}"),
        "sweep": printed_by("sweep", *sweep, f"--workdir={folder / 'sweep'}"),
    }


if __name__ == "__main__":
    address, host, compiled, scenario, folder = sys.argv[1:]
    place = {"coordinator": address, "num_processes": 2, "process_id": int(host)}
    hosts.start(Cluster(distributed=True, cpu_devices=2, compilation_cache=compiled, **place))
    print(json.dumps(globals()[scenario](pathlib.Path(folder))))
