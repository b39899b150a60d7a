import numpy as np
import pytest
from graphs_by_hand import WEIGHTS, predictor_of, random_graph
from scipy.sparse import csgraph

import posjax
from posjax import theory
from posjax.cli.main import main
from support import results_of, validation


def test_a_saved_model_predicts_and_is_explained(tmp_path, capsys, refusal):
    predictor_of("shortest_paths").save(tmp_path)
    workdir = f"--workdir={tmp_path}"
    assert main(["predict", workdir, "--values=0,1,inf,inf,0,2.5,inf,inf,0"]) == 0
    assert capsys.readouterr().out.split() == ["0,1,3.5", "inf,0,2.5", "inf,inf,0"]
    assert main(["explain", workdir]) == 0
    assert "Proved for every number of vertices" in capsys.readouterr().out
    assert (tmp_path / "network.png").exists()
    assert "square matrix" in refusal("predict", workdir, "--values=0,1,2")
    assert "lists to lists" in refusal("bound", workdir)
    assert "restarts of its own" in refusal(
        "run", f"--init_from={tmp_path}", f"--workdir={tmp_path / 'next'}"
    )


@pytest.mark.slow
def test_a_short_search_learns_a_function_of_graphs_exactly(tmp_path):
    task = posjax.Task.from_graph_function(lambda w: np.isfinite(csgraph.dijkstra(w)))
    sizes = {"n": 4, "restarts": 16, "steps": 400, "train_samples": 400, "eval_samples": 100}
    posjax.fit(
        task, model="looped", lengths=(), scales=(1,), workdir=tmp_path, progress=False, **sizes
    )
    predictor, weights = posjax.load(tmp_path), random_graph(40, 0.04)
    assert predictor.results["exact"]
    np.testing.assert_array_equal(predictor(weights), task.function(weights))
    assert theory.prove(theory.extract(predictor), "reachability").every_length


@pytest.mark.slow
@pytest.mark.parametrize("task", WEIGHTS)
def test_the_default_run_is_exact_on_large_graphs_and_is_proved(task, tmp_path):
    assert main(["run", f"--task={task}", "--model=looped", f"--workdir={tmp_path}"]) == 0
    for scores in results_of(tmp_path)["metrics"]["length_times_1000"]["256"].values():
        assert scores["relative_error"] ** 2 < 1e-12
        assert not scores["wrong_infinities"]
    assert {"scale.png", "length.png"} <= {path.name for path in tmp_path.iterdir()}
    assert theory.prove(theory.extract(posjax.load(tmp_path)), task).every_length


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_standard_transformer_learns_small_graphs():
    predictor = posjax.fit("shortest_paths", model="standard", n=3, steps=1000, progress=False)
    assert validation(predictor) < 0.05
    assert validation(predictor, "wrong_infinities") < 0.01
    with pytest.raises(ValueError, match="exactly 3"):
        predictor(random_graph(4, 1))
