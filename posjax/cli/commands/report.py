"""Compares the finished runs in a folder: writes report.html, results.csv and figures."""

from collections.abc import Sequence

from posjax.cli.flags import Flags
from posjax.sweeps.folder import SweepFolder
from posjax.sweeps.report import PAGE, write_report


def main(arguments: Sequence[str]) -> None:
    flags = Flags(__doc__)
    flags.add("workdir", str, "the folder of a sweep, or one that holds runs", required=True)
    flags.parse(arguments)
    folder = SweepFolder(flags["workdir"])
    outcomes = write_report(folder)
    finished, missing = (
        len({e.run for e in part}) for part in (outcomes.finished, outcomes.missing)
    )
    print(f"{finished} runs have finished and {missing} are missing: see {folder.path / PAGE}")
