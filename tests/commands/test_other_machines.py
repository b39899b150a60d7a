"""Machines that lack a package, allow the use of only some cores, or belong to a cluster."""

import builtins
import io
import logging
import os
import queue
import sys
import types

import absl.logging
import jax
import pytest
from jaxlib import xla_client

import posjax
from posjax.config.process import Cluster
from posjax.distributed import hosts
from posjax.libraries import quiet_libraries


@pytest.mark.parametrize("package", ["tensorflow_datasets", "array_record"])
def test_a_missing_package_for_datasets_is_named(package, monkeypatch, refusal, tmp_path):
    monkeypatch.setitem(sys.modules, package, None)
    sizes = ["--task=sort", "--train_samples=8", "--eval_samples=2", "--scales=1"]
    line = refusal("build_dataset", *sizes, f"--data_dir={tmp_path}")
    assert package in line
    assert not list(tmp_path.iterdir())
    (tmp_path / "dataset_info.json").write_text("{}")
    line = refusal("run", f"--dataset={tmp_path}", f"--workdir={tmp_path / 'run'}")
    assert package in line
    assert "use an .npz file" in line
    assert "damaged" not in line


@pytest.mark.skipif(sys.platform != "linux", reason="quotas are Linux's")
@pytest.mark.parametrize(("quota", "devices"), [("200000 100000", 2), ("max 100000", 8)])
def test_a_containers_quota_limits_the_devices(quota, devices, monkeypatch):
    limit, exists, real_open, chosen = "/sys/fs/cgroup/cpu.max", os.path.exists, open, {}

    def fake_open(path, *args, **kwargs):
        return io.StringIO(quota) if path == limit else real_open(path, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(os, "cpu_count", lambda: 64)
        patch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
        patch.setattr(os.path, "exists", lambda path: path == limit or exists(path))
        patch.setattr(builtins, "open", fake_open)
        patch.setattr(type(jax.config), "values", {"jax_num_cpu_devices": -1})
        patch.setattr(jax.config, "update", chosen.__setitem__)
        patch.delenv("XLA_FLAGS", raising=False)
        hosts.start(Cluster(), 32)
    assert chosen["jax_num_cpu_devices"] == devices


def slurm(tasks, rank, visible, node=0, **more):
    place = {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_NODEID": node, "SLURM_LOCALID": rank}
    return place | {"CUDA_VISIBLE_DEVICES": visible} | more


@pytest.mark.parametrize(
    ("environment", "given", "taken"),
    [
        (slurm("1(x2)", 0, "0,1,2,3"), (), []),
        (slurm("4(x2)", 3, "0,1,2,3"), (), [3]),
        (slurm("4(x2),2", 1, "0,1,2,3", node=2), (), [2, 3]),
        (slurm("4", 2, "2"), (), []),
        (slurm("2", 1, "0,1", SLURM_GPUS_PER_TASK=2), (), []),
        (slurm("4", 3, "0,1,2,3", JAX_LOCAL_DEVICE_IDS=0), (), None),
        (slurm("4", 3, "0,1,2,3"), (1, 2), (1, 2)),
        (slurm("1", 0, "", OMPI_COMM_WORLD_LOCAL_SIZE=4, OMPI_COMM_WORLD_LOCAL_RANK=2), (), [2]),
        ({}, (), None),
    ],
)
def test_each_task_takes_its_own_gpus(environment, given, taken, monkeypatch):
    asked = []
    monkeypatch.setattr(os, "environ", {name: str(value) for name, value in environment.items()})
    monkeypatch.setattr(jax.distributed, "initialize", lambda *args, **_: asked.append(args[3]))
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    hosts.start(Cluster(distributed=True, local_device_ids=given))
    assert asked == [taken]


@pytest.mark.parametrize("flags", ["0", "0,0 --distributed", "-1 --distributed"])
def test_bad_device_ids_are_refused(flags, refusal, monkeypatch):
    monkeypatch.delattr(jax.distributed, "initialize")
    assert "must be different numbers" in refusal("check", *f"--local_device_ids={flags}".split())


def test_hosts_with_unequal_devices_or_no_link_get_one_line(monkeypatch):
    def unreachable(values):
        raise jax.errors.JaxRuntimeError("no route")

    said = []
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(hosts, "_join", lambda cluster: None)
    monkeypatch.setattr(hosts, "_exit_now", said.append)
    monkeypatch.setattr(hosts, "sum_over_devices", unreachable)
    hosts.start(Cluster(distributed=True))
    assert said[0].endswith("an all-reduce between their devices failed (no route)")
    devices = [types.SimpleNamespace(process_index=host) for host in (0, 0, 1)]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    with pytest.raises(ValueError, match="there are 2 on host 0, 1 on host 1"):
        hosts.start(Cluster(distributed=True))


def test_a_slice_that_joins_unasked_is_refused(refusal, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    line = refusal("run", "--task=sort", f"--workdir={tmp_path}")
    assert "has joined 4 hosts; run the command on all of them with --distributed" in line
    assert os.environ["TPU_HOST_BOUNDS"] == "1,1,1"
    with pytest.raises(ValueError, match=r"call jax\.distributed\.initialize"):
        posjax.fit("sort", n=2, train_samples=128, eval_samples=2)


def test_a_slice_that_waits_for_its_other_hosts_ends_in_a_time_out(monkeypatch):
    complaints, said = queue.Queue(), []
    monkeypatch.setattr(hosts, "_exit_now", complaints.put)
    monkeypatch.setattr(jax, "process_count", lambda: said.append(complaints.get(timeout=60)) or 1)
    hosts.start(Cluster(peer_timeout=1))
    assert said[0].startswith("no devices after 1 s")


@pytest.mark.parametrize(
    ("command", "chosen", "set_to"),
    [("predict", "", "cpu"), ("explain", "", "cpu"), ("predict", "cuda", None)],
)
def test_reading_a_run_leaves_the_accelerator_alone(command, chosen, set_to, refusal, monkeypatch):
    settings = {}
    monkeypatch.setenv("JAX_PLATFORMS", chosen)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    assert "--workdir" in refusal(command)
    assert settings.get("jax_platforms") == set_to


@pytest.mark.parametrize(("chosen", "claims"), [(None, False), ("true", True)])
def test_a_worker_claims_gpu_memory_only_as_it_needs_it(chosen, claims, monkeypatch):
    monkeypatch.setattr(os, "environ", {"XLA_PYTHON_CLIENT_PREALLOCATE": chosen} if chosen else {})
    hosts.start(Cluster())
    assert xla_client.generate_pjrt_gpu_plugin_options()["preallocate"] == claims


def test_calls_that_overlap_in_threads_leave_logging_as_it_was(monkeypatch):
    logger, root = absl.logging.get_absl_logger(), logging.getLogger()
    monkeypatch.setattr(root, "handlers", [])
    monkeypatch.setattr(logger, "level", logging.INFO)
    first, second = quiet_libraries(), quiet_libraries()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert (logger.level, len(root.handlers)) == (logging.CRITICAL, 1)
    second.__exit__(None, None, None)
    assert (logger.level, root.handlers) == (logging.INFO, [])
