"""Chooses which of a machine's GPUs this process uses, under Slurm or Open MPI.

Here a *task* is one process that the launcher starts, and its *local rank* is its index among the
tasks on its machine.

JAX's own choice of GPUs is often wrong. By default it takes the single GPU whose number is the
task's local rank. That leaves GPUs idle if there are fewer tasks than GPUs, and fails if Slurm
makes only a task's own GPU visible to it. If the coordinator's address is given explicitly, JAX
instead makes every task take all the GPUs.
"""

import re
from collections.abc import Mapping


def own_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Returns the `local_device_ids` for `jax.distributed.initialize`.

    An empty list means all visible GPUs, and None leaves the choice to JAX.
    """
    place = _local_rank_and_size(environment)
    if place is None or environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    rank, tasks = place
    visible = len(re.findall(r"[^,\s]+", environment.get("CUDA_VISIBLE_DEVICES", "")))
    if tasks == 1 or visible == 1 or "SLURM_GPUS_PER_TASK" in environment:
        return []
    share = max(1, visible // tasks)
    return list(range(rank * share, (rank + 1) * share))


def _local_rank_and_size(environment: Mapping[str, str]) -> tuple[int, int] | None:
    """Returns this task's local rank and the number of tasks on its machine, if they are known."""
    # Open MPI is checked first, as mpirun may itself run under Slurm.
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:
        rank, size = (environment[f"OMPI_COMM_WORLD_LOCAL_{name}"] for name in ("RANK", "SIZE"))
        return int(rank), int(size)
    # A value like "4(x2),3" means two machines with 4 tasks each, and one with 3.
    if "SLURM_STEP_TASKS_PER_NODE" in environment:
        groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
        by_node = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
        return int(environment["SLURM_LOCALID"]), by_node[int(environment["SLURM_NODEID"])]
    return None
