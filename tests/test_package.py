import ast
import collections
import dataclasses
import graphlib
import importlib.util
import re
import runpy
import subprocess
import sys

import pytest

from posjax.config.run import OF_A_RUN
from posjax.kinds import KINDS, model_names
from posjax.layers.encodings import FIXED_ENCODINGS
from posjax.models.prompts.layouts import LAYOUTS
from posjax.optim.recipe import _DECAYS
from posjax.tasks.registry import TASKS
from support import ROOT, run_python

# Each part of the package may import only from those before it.
PARTS = [
    *("version", "types", "errors", "limits", "libraries", "paths", "trees", "config"),
    *("layers", "nnx", "optim", "tasks", "baselines", "distributed", "storage", "reporting"),
    *("models", "predictor", "protocols", "algorithms", "kinds", "theory", "loading"),
    *("training", "sklearn", "sweeps", "benchmarks", "__init__", "cli"),
]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text("utf-8")
    for path in (ROOT / "posjax").rglob("*.py")
}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES
}
WITH_VERBATIM_OUTPUT = ("functions.md",)  # Each example is followed by all that it prints.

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


LIGHT_ANSWER = """
import sys
from posjax.cli.main import main
assert main(sys.argv[2:]) == int(sys.argv[1])
assert "jax" not in sys.modules
"""


@pytest.mark.parametrize(
    "command", ["0 --help", "0 run --help", "2 run --no_such_flag", "2 run --task=sort --steps=-1"]
)
def test_help_and_a_refused_flag_need_no_jax(command):
    run_python(LIGHT_ANSWER, *command.split())


def test_the_flags_are_those_of_the_tables_that_they_cannot_import():
    fields = {f.name: f.metadata for group in OF_A_RUN for f in dataclasses.fields(group)}
    groups = [*(kind.settings for kind in KINDS), *(task.Settings for task in TASKS.values())]
    assert {field.name for group in groups for field in dataclasses.fields(group)} <= fields.keys()
    assert fields["model"]["help"].endswith(", ".join(model_names()))
    assert set(fields["preset"]["choices"]) == {name for kind in KINDS for name in kind.presets}
    assert set(fields["encoding"]["choices"]) == {*FIXED_ENCODINGS, "learned"}
    assert set(fields["layout"]["choices"]) == LAYOUTS.keys()
    assert set(fields["schedule"]["choices"]) == _DECAYS.keys()


def imported_names(source, package):
    """Returns the dotted names that this source imports, by any form of import."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and re.search(
            "import_module|__import__", ast.unparse(node.func)
        ):
            names += re.findall(r"'(posjax[\w.]*)", ast.unparse(node))
    return names


def imported_parts(source, package):
    ours = ([*name.split("."), ""] for name in imported_names(source, package))
    return {part if part in PARTS else "__init__" for root, part, *_ in ours if root == "posjax"}


@pytest.mark.parametrize(
    ("statement", "part"),
    [
        ("from posjax.cli.commands.run import main", "cli"),
        ("import posjax.cli.commands.run as command", "cli"),
        ("from posjax import cli", "cli"),
        ("from ..cli import run", "cli"),
        ("from .. import cli", "cli"),
        ("def late(): importlib.import_module(f'posjax.cli.{name}')", "cli"),
        ("from posjax import load", "__init__"),
        ("import posjax", "__init__"),
    ],
)
def test_every_form_of_import_is_seen(statement, part):
    assert imported_parts(statement, "posjax.tasks") == {part}


def test_imports_point_one_way():
    paths = [path.relative_to(ROOT) for path in (ROOT / "posjax").rglob("*.py")]
    assert len(paths) > len(PARTS)
    for path in paths:
        later = PARTS[PARTS.index(path.parts[1].removesuffix(".py")) + 1 :]
        imported = imported_parts((ROOT / path).read_text(), ".".join(path.parts[:-1]))
        assert not imported.intersection(later), path


def test_no_import_goes_in_a_circle():
    """Imports within functions, and those for type checking, count too."""
    modules = {name.removesuffix(".__init__"): source for name, source in SOURCES.items()}
    graph = {}
    for name, source in SOURCES.items():
        imported = imported_names(source, name.rpartition(".")[0])
        owners = {each if each in modules else each.rpartition(".")[0] for each in imported}
        graph[name.removesuffix(".__init__")] = owners & modules.keys()
    assert "posjax.training.run" in graph["posjax.training.loop"]
    graphlib.TopologicalSorter(graph).prepare()  # It raises CycleError, which lists the cycle.


def test_the_trainer_knows_nothing_of_algorithms():
    sources = {name: text for name, text in SOURCES.items() if name.startswith("posjax.training.")}
    assert sources
    for name, source in sources.items():
        assert not re.findall(r"(?i)scan|(?<!jax\.)stage|famil|posjax\.algorithms", source), name


def test_no_two_classes_have_one_name():
    """An NNX module has the name of its Linen twin on purpose, as it does in Flax."""
    names = collections.Counter(
        node.name
        for module, source in SOURCES.items()
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ClassDef) and not module.startswith("posjax.nnx.")
    )
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name != "README.md"))
        for name, blocks in EXAMPLES.items()
        if blocks
    ],
)
def test_the_examples_in_the_docs_run(page, tmp_path, monkeypatch, capsys):
    text = next(each for each in PAGES if each.name == page).read_text()
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for block in EXAMPLES[page]:
        exec(block, namespace)
        shown = re.match(r"```\n\n```text\n(.*?)```", text.partition(block)[2], re.DOTALL)
        printed = capsys.readouterr().out
        assert page not in WITH_VERBATIM_OUTPUT or printed == shown[1]


def test_the_tables_of_flags_are_what_the_settings_give():
    maker = runpy.run_path(str(ROOT / "docs" / "make_flags.py"))
    assert maker["PAGE"].read_text("utf-8") == maker["page"](), "run python docs/make_flags.py"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "BUILD_NOTES.md"], ids=lambda page: page.name)
def test_every_link_in_the_docs_leads_somewhere(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        titles = (
            re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if heading else [""]
        )
        assert heading in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles], (
            file
        )


def test_no_folder_has_more_than_12_modules():
    modules = (path for path in (ROOT / "posjax").rglob("*.py") if path.stem != "__init__")
    assert max(collections.Counter(path.parent for path in modules).values()) <= 12
