"""One of two hosts, which goes through several runs and prints what became of each as JSON."""

import contextlib
import io
import json
import pathlib
import shutil
import signal
import sys

import jax
from jax.experimental import multihost_utils

import posjax
from posjax.cli.main import main
from posjax.config.process import Cluster
from posjax.distributed import hosts
from posjax.storage.folder import RunFolder
from posjax.training import dispatch
from posjax.trees import checksum
from support import TINY, TINY_CHOICES

SGD = TINY_CHOICES | {"optimizer": "sgd", "learning_rate": 0.1, "steps": 20}
SEEDS = TINY_CHOICES | {"num_seeds": 3, "log_every": 10, "checkpoint_every": 40}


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
    """The dispatches after which the host touched the state, and the bytes sent after each."""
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


def plain(folder):
    host = jax.process_index()
    return {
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
    address, host, cache, scenario, folder = sys.argv[1:]
    place = {"coordinator": address, "num_processes": 2, "process_id": int(host)}
    hosts.start(Cluster(distributed=True, cpu_devices=2, compilation_cache=cache, **place))
    print(json.dumps(globals()[scenario](pathlib.Path(folder))))
