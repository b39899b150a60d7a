"""Times a sweep that writes to a simulated bucket with latency, against one that writes locally."""

import statistics
import tempfile

from posjax.benchmarks.bucket_server import Bucket, serving
from posjax.benchmarks.whole_runs import OURS, measure

RUNS, LATENCY = 32, 0.05
# This is about a tenth of the default run's steps. In longer runs, the training time would hide the
# cost of writing to the bucket.
STEPS = 500
ROUNDS = 2


def time_sweeps() -> list[list[str]]:
    """Times the same sweep in a local folder and in the bucket, and returns a row for each.

    A row holds the mean time in seconds, its ratio to the local time, and the number of requests
    that the bucket received.
    """
    seeds = ",".join(map(str, range(RUNS)))
    sweep = ["sweep", "--tasks=cummin", f"--seeds={seeds}", f"--steps={STEPS}"]
    local, remote, requests = [], [], []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            local.append(measure(OURS, [*sweep, f"--workdir={folder}"]).seconds)
        with serving(bucket := Bucket(LATENCY, rewrite_seconds=1)) as url:
            remote.append(measure(OURS, [*sweep, f"--workdir={url}/sweep"]).seconds)
        requests.append(len(bucket.requests))
    here, there = statistics.mean(local), statistics.mean(remote)
    return [
        ["local folder", f"{here:.1f}", "1.00", ""],
        ["bucket", f"{there:.1f}", f"{there / here:.2f}", f"{statistics.mean(requests):,.0f}"],
    ]
