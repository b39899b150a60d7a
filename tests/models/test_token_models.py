import jax
import numpy as np
import pytest

from posjax.models.prompts.layouts import _CHARACTERS, LAYOUTS
from posjax.tasks.tokens.prompt_text import EXAMPLE, parse_prompts
from support import objective_of, random_variables

SMALL = {"num_layers": 2, "width": 6, "mlp_width": 8}
WITH_DECOYS = EXAMPLE.replace("CatB 2,", "Cat-D, CatB 2, Cat+K,")


def small_model(**choices):
    return objective_of(**SMALL, **choices).model.module


def prompts(*texts):
    return parse_prompts(texts, ["min", "max"])


@pytest.mark.parametrize("name", ["positional", "standard", "rope", "hybrid"])
def test_no_causal_model_sees_the_future(name):
    model = small_model(task="khop", model=name, n=7)
    # Row i differs from the last row at position i alone.
    ids = np.int32([1, 4, 5, 6, 4, 7, 5]) + np.eye(8, 7, dtype=np.int32)
    logits = np.asarray(jax.jit(model.apply)(random_variables(model, ids), ids))
    changed = (logits[:7] != logits[7]).any(axis=-1)
    np.testing.assert_array_equal(changed, np.triu(np.ones((7, 7), bool)))


def test_the_authors_layout_spells_the_prompt_on_99_nodes():
    text, values = map(np.asarray, LAYOUTS["characters"].encode(prompts(WITH_DECOYS)))
    assert "".join(_CHARACTERS[i] for i in text[0, :90].argmax(axis=1)) == (
        "CatACat-DCatBCat+KCatCCatDCatECatFCatGCatHFind min of categories CatA, CatB, CatD and CatG"
    )
    np.testing.assert_allclose(values[0, :, 0], [0] * 90 + [1.5, 2, 0.7, 3, 1, 2.5, 4, 2, 0])
    assert LAYOUTS["characters"].nodes == text.shape[1] == 99


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_does_not_match_the_question_to_the_items(layout):
    both = prompts(WITH_DECOYS, WITH_DECOYS.replace("and CatG", "and CatH"))
    text, values = map(np.asarray, LAYOUTS[layout].encode(both))
    assert (text[0] != text[1]).any(axis=1).sum() == 1
    np.testing.assert_array_equal(values[0], values[1])


@pytest.mark.parametrize(
    ("choices", "equivariant"),
    [({}, True), ({"model": "normalized"}, True), ({"model": "standard"}, False)],
)
def test_the_tuned_path_is_the_plain_one_and_gates_keep_the_symmetry(choices, equivariant):
    model = small_model(task="mixed_min", **choices)
    batch = prompts(WITH_DECOYS, WITH_DECOYS)
    batch["values"][1] *= 1000
    variables = random_variables(model, batch)
    plain = np.asarray(jax.jit(model.apply)(variables, batch))
    tuned = jax.jit(lambda v: model.apply(v, batch, model.apply(v, method="fold")))(variables)
    np.testing.assert_allclose(tuned[0], plain[0], rtol=1e-4)
    assert np.allclose(plain[1], 1000 * plain[0], rtol=1e-4) == equivariant
