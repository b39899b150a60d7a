"""Which of a node's GPUs a process takes under Slurm or Open MPI.

Left to itself JAX takes the one numbered as the task is. That leaves GPUs idle when tasks are
fewer, and fails when Slurm shows a task only its own. With `--coordinator` it takes them all.
"""

import re
from collections.abc import Mapping


def own_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """As `local_device_ids`: empty for all that it sees, and None to leave the choice to JAX."""
    place = _place_on_node(environment)
    if place is None or environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    rank, tasks = place
    visible = len(re.findall(r"[^,\s]+", environment.get("CUDA_VISIBLE_DEVICES", "")))
    if tasks == 1 or visible == 1 or "SLURM_GPUS_PER_TASK" in environment:
        return []
    share = max(1, visible // tasks)
    return list(range(rank * share, (rank + 1) * share))


def _place_on_node(environment: Mapping[str, str]) -> tuple[int, int] | None:
    """This task's rank on its node, and how many tasks are there."""
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:  # First, as mpirun may itself run under Slurm.
        rank, size = (environment[f"OMPI_COMM_WORLD_LOCAL_{name}"] for name in ("RANK", "SIZE"))
        return int(rank), int(size)
    if "SLURM_STEP_TASKS_PER_NODE" in environment:  # Like 4(x2),3 for three nodes.
        groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
        by_node = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
        return int(environment["SLURM_LOCALID"]), by_node[int(environment["SLURM_NODEID"])]
    return None
