"""Sweeps that compare models, modules and attention layers, and the figures that show them."""

import dataclasses
import functools
import io
import json

import flax.linen as nn
import matplotlib
import numpy as np
import pytest
from matplotlib.backends.backend_pdf import PdfPages

import posjax
from posjax.config.process import Options
from posjax.reporting.diagram import network_figure
from posjax.reporting.figures import attention_figure
from posjax.reporting.legends import in_words, legend_entries
from posjax.sweeps.folder import SweepFolder
from posjax.sweeps.plans import make_plan
from posjax.sweeps.studies import Grid
from stored_runs import store_run
from support import config_of


@dataclasses.dataclass(frozen=True)
class Sizes:
    hidden: int = 2


class Scaled(nn.Module):
    gain: float
    sizes: Sizes = Sizes()

    @nn.compact
    def __call__(self, x):
        return self.gain * nn.Dense(x.shape[-1])(nn.Dense(self.sizes.hidden)(x))


class Sloped(posjax.PositionalAttention):
    slope: float = 0.0


ARRAYS = np.random.default_rng(0).normal(size=(40, 3)), np.random.default_rng(1).normal(size=40)


def plan_of(workdir, axes, **fixed):
    return make_plan([Grid(axes, {"task": "cummin"} | fixed)], [0], SweepFolder(workdir), Options())


def legend_of(plan):
    return [in_words(entry.variant) for entry in plan]


def store(workdir, plan):
    SweepFolder(workdir).write_plan(plan, worker=0)
    for entry, run in plan.items():
        store_run(workdir, entry.run, run.config)


@pytest.mark.parametrize("task", ["cummin", ARRAYS], ids=["built in", "arrays"])
def test_models_differ_only_in_what_they_need(task, tmp_path):
    plan = plan_of(tmp_path, {"model": ["positional", "standard"]}, task=task)
    ours, theirs = (run.config.values for run in plan.values())
    assert {name for name in ours if ours[name] != theirs[name]} <= {"model", "positions_in_input"}
    assert [run.config for run in plan.values()] == [config_of(**r.choices) for r in plan.values()]


@pytest.mark.parametrize("task", ["cummin", ARRAYS], ids=["built in", "arrays"])
def test_a_users_module_gets_the_recipe_of_its_rival(task, tmp_path):
    ours, theirs = plan_of(tmp_path, {"model": ["positional", Scaled(1.0)]}, task=task).values()
    assert ours.config.recipe == theirs.config.recipe
    assert not ours.config.values["symmetries"]


def test_a_chosen_recipe_holds_for_all_models_and_the_legend_names_the_rest(tmp_path):
    plan = plan_of(tmp_path, {"model": ["positional", "standard"]}, preset="quick", symmetries=True)
    assert [run.config.values["root_loss"] for run in plan.values()] == [True, True]
    assert legend_of(plan) == [
        "positional, no positions in the input, no biases",
        "standard, with positions in the input, with biases",
    ]


def test_a_looped_model_keeps_its_optimiser_and_the_legend_says_so(tmp_path):
    plan = plan_of(tmp_path, {"model": ["positional", "looped"]})
    assert list(plan.values())[1].config == config_of("cummin", model="looped")
    assert all("batch size" in label for label in legend_of(plan))


def test_a_sweep_that_began_with_each_models_own_recipe_keeps_them(tmp_path):
    models = ["positional", "standard"]
    begun = plan_of(tmp_path, {"model": models[:1]}) | plan_of(tmp_path, {"model": models[1:]})
    store(tmp_path, begun)
    plan = plan_of(tmp_path, {"model": models})
    assert [entry.run for entry in plan] == [entry.run for entry in begun]
    assert legend_of(plan) == [
        "positional, quick preset, with symmetries",
        "standard, fast preset, no symmetries",
    ]


def test_lone_runs_in_the_folder_do_not_change_a_comparison(tmp_path):
    axes = {"model": ["positional", "standard"]}
    for model in axes["model"]:
        store(tmp_path, plan_of(tmp_path, {"model": [model]}))
    for status in ("to do", "finished"):
        plan = plan_of(tmp_path, axes)
        assert [run.config.run.preset for run in plan.values()] == ["fast", "fast"]
        assert [run.status for run in plan.values()] == [status, "finished"]
        store(tmp_path, plan)


def test_attention_layers_are_labelled_by_their_fields_and_keep_the_default_recipe(tmp_path):
    layers = [None, *(functools.partial(Sloped, slope=slope) for slope in np.array([0.5, 2]))]
    plan = plan_of(tmp_path, {"attention": layers})
    assert legend_of(plan) == [
        "positional",
        "Sloped attention, slope 0.5",
        "Sloped attention, slope 2.0",
    ]
    assert {run.config.recipe for run in plan.values()} == {config_of("cummin").recipe}


@pytest.mark.slow
def test_modules_that_differ_in_a_field_train_as_they_do_alone(tmp_path):
    brief = {"n": 2, "steps": 5, "optimizer": "sgd", "scales": 1, "progress": False}
    brief |= {"train_samples": 128, "eval_samples": 8}
    modules = [Scaled(0.5), Scaled(2.0)]
    runs = posjax.sweep("cummin", grid={"model": modules}, seeds=[0], workdir=tmp_path, **brief)
    alone = posjax.fit("cummin", model=modules[1], **brief).results["metrics"]["validation"]
    assert runs[1]["metrics"]["validation"] == pytest.approx(alone, rel=1e-4)
    finished = SweepFolder(tmp_path).outcomes().finished
    assert sorted(legend_of(finished)) == ["Scaled, gain 0.5", "Scaled, gain 2.0"]


def test_modules_may_differ_in_a_nested_field(tmp_path):
    plan = plan_of(tmp_path, {"model": [Scaled(1.0, Sizes(2)), Scaled(1.0, Sizes(8))]})
    assert legend_of(plan) == ["Scaled, sizes hidden 2", "Scaled, sizes hidden 8"]


def test_a_stored_run_of_a_module_belongs_to_the_module_with_its_fields(tmp_path):
    name = f"cummin-{__name__}:Scaled-0"
    store_run(tmp_path, name, config_of("cummin", model=Scaled(2.0)))
    folder = SweepFolder(tmp_path).run(name)
    folder.write("module/fingerprint.json", b"[]")
    folder.write("module/fields.json", json.dumps({"gain": "2.0"}).encode())
    plan = plan_of(tmp_path, {"model": [Scaled(0.5), Scaled(2.0), Scaled(2.0, Sizes(8))]})
    assert [entry.run == name for entry in plan] == [False, True, False]


def test_two_layers_of_one_name_are_refused(tmp_path):
    layers = [lambda slope=slope, **settings: Sloped(slope=slope, **settings) for slope in (0, 1)]
    with pytest.raises(ValueError, match=r"two values of attention .* functools.partial"):
        plan_of(tmp_path, {"attention": layers})


@pytest.mark.parametrize(
    ("label", "words"),
    [
        (
            "positional num_layers=2 train_samples=5000",
            "positional, 2 layers, 5,000 training samples",
        ),
        ("standard num_heads=1 optimizer=soap", "standard, 1 head, SOAP"),
        ("rope learning_rate=0.01 n=16", "rope, learning rate 0.01, length 16"),
        ("normalized attention=Mine causal=False", "normalized, Mine attention, no causal"),
    ],
)
def test_a_legend_is_in_words(label, words):
    assert in_words(label) == words


def test_a_plot_of_several_predictors_names_what_differs():
    configs = [config_of("cummin", num_layers=layers).stored for layers in (1, 2)]
    assert legend_entries(configs) == ["positional, 1 layer", "positional, 2 layers"]
    assert legend_entries(configs[:1]) == ["positional"]


@pytest.mark.parametrize(("form", "type_3"), [("pdf", b"/Type3"), ("eps", b"/FontType 3 ")])
def test_no_figure_has_type_3_fonts(form, type_3):
    maps = attention_figure(np.ones((1, 1, 2, 2)), "title")
    for figure in (maps, network_figure({"sends": np.zeros((1, 2), int)}, ["step"], "title")):
        figure.savefig(file := io.BytesIO(), format=form)
        assert type_3 not in file.getvalue()
    assert matplotlib.rcParams["pdf.fonttype"] == 3  # The caller's rcParams are unchanged.
    matplotlib.figure.Figure.savefig(maps, file := io.BytesIO(), format=form)
    assert type_3 in file.getvalue()


def test_pages_of_the_callers_pdf_follow_the_callers_fonts():
    figure, files = attention_figure(np.ones((1, 1, 2, 2)), "title"), []
    for save in (type(figure).savefig, matplotlib.figure.Figure.savefig):
        with PdfPages(file := io.BytesIO(), metadata={"CreationDate": None}) as pages:
            save(figure, pages, format="pdf")
        files.append(file.getvalue())
    assert files[0] == files[1]
