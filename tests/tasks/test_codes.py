import jax
import numpy as np
import pytest

import posjax
from posjax.tasks.tokens import khop, mixed
from posjax.tasks.tokens.codes import ranks, shuffled_codes
from posjax.tasks.tokens.prompt_text import EXAMPLE
from support import objective_of, random_variables

SMALL = {"num_layers": 1, "width": 12, "mlp_width": 24}
KEY = jax.random.key(1)


def some_prompts(count=300):
    return mixed.sample_examples(np.random.default_rng(0), count, ["min"]).inputs


def test_ranks_are_those_of_a_stable_sort():
    numbers = np.random.default_rng(0).integers(4, size=(50, 9))
    np.testing.assert_array_equal(ranks(numbers), numbers.argsort(kind="stable").argsort())


def test_every_order_of_the_codes_is_as_likely():
    present = np.tile([True, False, True, True], (6000, 1))
    codes = np.asarray(shuffled_codes(present, KEY))[:, [0, 2, 3]]
    orders, counts = np.unique(codes, axis=0, return_counts=True)
    assert (np.sort(orders) == [0, 1, 2]).all()
    np.testing.assert_allclose(counts, [1000] * 6, rtol=0.1)


@pytest.mark.parametrize("key", [None, KEY])
def test_coding_a_prompt_only_renames(key):
    before = some_prompts()
    after = mixed.coded(before, key)

    def equal_pairs(prompts):
        names = np.concatenate([prompts["symbols"], prompts["query"]], axis=1)
        return names[:, :, None] == names[:, None]

    np.testing.assert_array_equal(equal_pairs(after), equal_pairs(before))
    np.testing.assert_array_equal(after["marks"] == 0, before["marks"] == 0)
    np.testing.assert_array_equal(after["values"], before["values"])
    assert after["symbols"].max() < mixed.ENTRIES


@pytest.mark.parametrize("key", [None, KEY])
def test_a_code_does_not_say_where_its_item_stands(key):
    prompts = some_prompts()
    moved = prompts | {name: prompts[name][:, ::-1] for name in ("symbols", "marks")}
    np.testing.assert_array_equal(*(mixed.coded(p, key)["query"] for p in (prompts, moved)))


@pytest.mark.parametrize("key", [None, KEY])
def test_khop_with_codes_is_causal_and_follows_a_renaming(key):
    model = objective_of("khop", model="standard", n=7, **SMALL).model.module
    ids = np.int32([[1, 4, 5, 6, 4, 7, 5]])
    logits = jax.jit(lambda given: model.apply(random_variables(model, ids), given, key))
    expected = np.asarray(logits(ids))[0]
    later = np.int32([[1, 4, 5, 6, 9, 8, 6]])
    np.testing.assert_allclose(logits(later)[0, :4], expected[:4], atol=1e-5)
    renaming = np.int32([0, 1, 2, 3, 13, 9, 4, 11, 10, 5, 6, 7, 8, 12, 14, 15])
    np.testing.assert_allclose(logits(renaming[ids])[0][:, renaming], expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_khop_with_codes_learns_letters_that_it_never_met():
    recipe = {"train_samples": 2000, "eval_samples": 100, "warmup_steps": 20, "steps": 400}
    trained = posjax.fit("khop", n=8, progress=False, **recipe, **SMALL)
    assert trained.results["metrics"]["ood"]["unseen_letters"]["accuracy_by_hops"]["0"] > 0.95
    assert trained([0, 9, 13, 4]).argmax(axis=-1).tolist() == [khop.BLANK, 9, 13, 4]
    six_letters = np.int32([0, 4, 5, 6, 7, 8, 9])
    with pytest.raises(ValueError, match="6 different letters"):
        trained(six_letters)
    assert np.isnan(jax.jit(trained)(six_letters)).any(axis=-1).all()


def test_the_default_mixed_model_takes_any_names_with_no_warning(recwarn):
    spec = objective_of("mixed_min", **SMALL).model.spec
    spec.read(EXAMPLE.replace("CatA", "Cata"))
    assert not recwarn
