"""Learns, reads back and proves the tasks of three outside suites, and writes a table of them."""

from collections.abc import Sequence

from posjax.benchmarks.suites.running import TABLE, check_proved_modules, run_suites, write_table
from posjax.cli.flags import Flags
from posjax.config.run import RunSettings
from posjax.storage.store import Store

_STEPS = ("learned", "read_back", "proved")


def main(arguments: Sequence[str]) -> None:
    flags = Flags(__doc__)
    flags.add(
        "workdir", str, "the folder from which it resumes; default runs/suites", "runs/suites"
    )
    flags.add("only", str, "suites or tasks, with commas between; default all", "")
    flags.add("seed", int, "seeds every run; default 0", 0)
    flags.parse(arguments)
    folder, seed = Store(flags["workdir"]), RunSettings.checked({"seed": flags["seed"]})["seed"]
    only = [name.strip() for name in flags["only"].split(",") if name.strip()]
    for outcome in run_suites(folder, seed, only):
        reached = ", ".join(step.replace("_", " ") for step in _STEPS if getattr(outcome, step))
        print(f"{outcome.task:24} {outcome.seconds:6.1f} s  {reached or 'not learned'}", flush=True)
    print(check_proved_modules(folder, seed))
    print(
        *write_table(folder, seed), f"The table is {folder.path / f'seed_{seed}' / TABLE}", sep="\n"
    )
