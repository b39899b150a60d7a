import ast
import dataclasses
import re
import subprocess
import sys

import pytest

from posjax.training.config import Config, Options
from posjax.training.hosts import Cluster
from support import ROOT

# Each folder may import only from those before it.
FOLDERS = [
    "layers",
    "tasks",
    "models",
    "theory",
    "baselines",
    "datasets",
    "training",
    "reporting",
    "sweeps",
    "performance",
    "cli",
]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES
}

LIGHT_IMPORT = """
import sys
import flax.linen, jax, optax
before = dict(jax.config.values)
import posjax
assert dict(jax.config.values) == before
assert not [name for name in sys.modules if name.startswith(("orbax.", "tensorflow", "matplotlib"))]
jax.config.update("jax_num_cpu_devices", 3)  # Fails once a device has been touched.
"""


def test_importing_posjax_loads_nothing_heavy_and_changes_nothing():
    result = subprocess.run([sys.executable, "-c", LIGHT_IMPORT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("folder", FOLDERS)
def test_imports_point_one_way(folder):
    later = {f"posjax.{name}" for name in FOLDERS[FOLDERS.index(folder) + 1 :]}
    paths = list((ROOT / "posjax" / folder).rglob("*.py"))
    assert paths
    for path in paths:
        nodes = [
            node
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom)
        ]
        assert not {".".join(node.module.split(".")[:2]) for node in nodes} & later, path


@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_the_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for block in EXAMPLES[page]:
        exec(block, namespace)


def test_every_flag_of_run_is_documented():
    page = (ROOT / "docs" / "flags.md").read_text()
    names = {
        field.name for owner in (Config, Options, Cluster) for field in dataclasses.fields(owner)
    }
    assert {name for name in names if f"`--{name}`" not in page} == {"dataset_checksum"}
