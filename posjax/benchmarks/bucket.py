"""Times a sweep that writes to a simulated bucket with latency, against one that writes locally."""

import statistics
import tempfile

from posjax.benchmarks.bucket_server import Bucket, serving
from posjax.benchmarks.whole_runs import OURS, measure

RUNS, LATENCY = 32, 0.05
# Train the default model for a tenth of its steps. Longer runs would hide the cost of their writes.
STEPS = 500
ROUNDS = 2


def time_sweeps() -> list[list[str]]:
    """Returns a row for each workdir: mean seconds, ratio to local, and number of requests."""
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
