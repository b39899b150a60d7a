"""Machines that lack a package, or that lend only a part of their cores."""

import builtins
import io
import os
import sys

import jax
import pytest

from posjax.cluster import hosts


def test_a_missing_array_record_is_named(monkeypatch, refusal, tmp_path):
    monkeypatch.setitem(sys.modules, "array_record", None)
    sizes = ["--task=sort", "--train_samples=8", "--eval_samples=2", "--scales=1"]
    assert "package array_record" in refusal("build_dataset", *sizes, f"--data_dir={tmp_path}")
    assert not list(tmp_path.iterdir())
    (tmp_path / "dataset_info.json").write_text("{}")
    line = refusal("run", f"--dataset={tmp_path}", f"--workdir={tmp_path / 'run'}")
    assert "package array_record" in line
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
        hosts.start(hosts.Cluster(), 32)
    assert chosen["jax_num_cpu_devices"] == devices
