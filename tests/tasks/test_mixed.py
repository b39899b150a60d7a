import itertools
import re
import statistics

import jax
import numpy as np
import pytest

from posjax.errors import InputError
from posjax.tasks.examples import SplitPlan
from posjax.tasks.tokens import mixed
from posjax.tasks.tokens.mixed_task import MIXED_TASKS
from posjax.tasks.tokens.prompt_text import EXAMPLE, parse_prompts, prompt_texts
from support import objective_of

FUNCTIONS = {"min": min, "max": max, "sum": sum}


def draw(task, count, scale=1, unseen=False):
    rng = np.random.default_rng(0)
    return mixed.sample_examples(rng, count, MIXED_TASKS[task].operations, scale, unseen)


@pytest.mark.parametrize("task", MIXED_TASKS)
@pytest.mark.parametrize(("scale", "unseen"), [(1, False), (10, True)])
def test_answers_and_the_floor_match_plain_python(task, scale, unseen):
    prompts, targets, *_ = draw(task, 200, scale, unseen)
    blind = mixed.query_blind_answers(prompts)
    traps = 0
    for row in range(200):
        prompt = {name: array[row].tolist() for name, array in prompts.items()}
        entries = list(zip(prompt["symbols"], prompt["marks"], prompt["values"], strict=True))
        items = {symbol: value for symbol, mark, value in entries if not mark}
        function = FUNCTIONS[mixed.OPERATIONS[prompt["operation"]]]
        assert (len(items), len(set(prompt["query"]))) == (8, 4)
        assert list(items) == sorted(items)
        assert targets[row, 0] == np.float32(function(items[name] for name in prompt["query"]))
        every_answer = map(function, itertools.combinations(items.values(), 4))
        assert blind[row, 0] == pytest.approx(statistics.mean(every_answer))
        traps += any(mark and symbol in prompt["query"] for symbol, mark, _ in entries)
    assert traps > 20
    assert {mixed.OPERATIONS[i] for i in prompts["operation"]} == set(MIXED_TASKS[task].operations)


@pytest.mark.parametrize(
    ("task", "scale", "floor"), [("mixed_min", 1, 0.0112), ("mixed_sum", 10, 11.7)]
)
def test_the_floor_has_its_known_value(task, scale, floor):
    examples = draw(task, 40_000, scale)
    scores = mixed.mixed_metrics(examples.targets, examples)
    assert (scores["mse"], scores["floor_mse"]) == (0, pytest.approx(floor, rel=0.05))


def test_answers_that_were_not_given_are_left_out():
    examples = draw("mixed_min", 3)
    assert mixed.mixed_metrics(examples.targets + np.c_[[2, np.nan, 2]], examples)["mse"] == 4
    assert np.isnan(mixed.mixed_metrics(np.full((3, 1), np.nan), examples)["mse"])


@pytest.mark.parametrize("unseen_names", [False, True])
def test_seen_and_unseen_names_are_tested_on_the_same_values(unseen_names):
    plan = SplitPlan(
        n=8, train_samples=50, eval_samples=50, scales=(1, 3), seed=0, unseen_names=unseen_names
    )
    splits = mixed.sample_splits(["min"], plan)
    if unseen_names:
        seen, unseen = splits.others["seen_names/3"], splits.tests[3]
    else:
        seen, unseen = splits.tests[3], splits.others["unseen_names/3"]
    np.testing.assert_array_equal(seen.targets, unseen.targets)
    for examples in (splits.train, splits.tests[1], seen):
        assert not re.search(r"Cat[a-t*_]", "".join(prompt_texts(examples.inputs)))
    assert not re.search(r"Cat[A-T+-]", "".join(prompt_texts(unseen.inputs)))


@pytest.mark.parametrize("unseen", [False, True])
def test_prompts_survive_being_written_and_read(unseen):
    prompts = draw("mixed_minmax", 100, unseen=unseen).inputs
    read = parse_prompts(prompt_texts(prompts), mixed.OPERATIONS)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=0.0051), read, prompts)


@pytest.mark.parametrize(
    "text",
    [
        EXAMPLE,
        "catH=2; catG: 4\nCatF 2.50 CatE 1e0, CatD\u00a03, CatC .7, CatB 2., CatA +1.5 "
        "find the MINIMUM of CatG CatD, CatB, and CatA?",
    ],
)
def test_a_prompt_may_be_typed_loosely(text):
    prompts = parse_prompts([text], ["min"])
    assert prompt_texts(prompts) == [
        "CatA 1.50, CatB 2.00, CatC 0.70, CatD 3.00, CatE 1.00, CatF 2.50, CatG 4.00, CatH 2.00, "
        "Cat+A, Cat+A. Find min of categories CatA, CatB, CatD and CatG"
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Find", "Give", "has no question"),
        ("min", "sum", "finds the min, not the sum"),
        ("1.5", "1,5", "cannot read '5'"),
        ("1.5", "1.5.2", "cannot read '2'"),
        ("1.5", "10³", "cannot read '10³'"),
        ("1.5", "1½", "cannot read '1½'"),
        ("1.5", "10₂", "cannot read '10₂'"),
        ("1.5", "nan", "cannot read 'nan'"),
        ("1.5", "-1", "values must be 0 or more"),
        ("1.5", "1e39", "finite in float32"),
        ("CatC 0.7", "CatC", "a name must have a value"),
        ("CatC 0.7", "CatZ 0.7", "names must be CatA to CatT"),
        ("CatC 0.7", "CatAB 0.7", "names must be CatA to CatT"),
        ("CatC 0.7", "CatB 0.7", "has 8 values, 7 names"),
        ("CatC 0.7", "CatC 0.7, Cat+A, Cat+B, Cat-C", "and 3 decoys"),
        ("and CatG", "and CatT", "asks for CatT, which is not a listed name"),
        ("and CatG", "and CatA", "must ask for 4 different names"),
    ],
)
def test_a_bad_prompt_is_refused_with_its_cause(old, new, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse_prompts([EXAMPLE.replace(old, new)], ["min"])


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (EXAMPLE.lower(), "Cata, Catb, Catc, Catd, Cate, Catf, Catg, Cath"),
        (EXAMPLE.replace("CatC", "Catc"), "Catc"),
        (EXAMPLE.replace("CatC", "Cat*A, Cat+a, CatC"), "Cat*A, Cat+a"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_names_that_a_model_cannot_know_get_a_warning(text, names):
    spec = objective_of("mixed_min", random_codes=False).task.spec
    spec.read(prompt_texts(draw("mixed_min", 100).inputs))
    with pytest.warns(UserWarning, match=re.escape(f"not trained on {names}, so")):
        spec.read([EXAMPLE, text])
