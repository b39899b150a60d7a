import numpy as np
import pytest

from posjax.tasks.examples import Examples, SplitPlan
from posjax.tasks.tokens import khop


def oracle(ids):
    hops, *letters = ids

    def hop(position, remaining):
        if remaining == 0:
            return letters[position]
        found = [j for j in range(1, position + 1) if letters[j - 1] == letters[position]]
        return hop(max(found), remaining - 1) if found else khop.UNDEFINED

    return [khop.BLANK, *(hop(position, hops) for position in range(len(letters)))]


def splits(n, samples=200):
    plan = SplitPlan(n=n, train_samples=samples, eval_samples=samples, scales=(), seed=0)
    return khop.sample_splits(plan)


@pytest.mark.parametrize("n", [2, 3, 9, 40])
def test_every_split_matches_the_oracle(n):
    drawn = splits(n)
    for inputs, targets, *_ in [drawn.train, drawn.validation, *drawn.others.values()]:
        assert targets.tolist() == [oracle(row) for row in inputs.tolist()]
        assert (targets == khop.UNDEFINED).any()
        assert (inputs[:, 1:] != inputs[:, :-1]).all()
        assert set(inputs[:, 0]) == {0, 1, 2, 3}


def test_a_repeated_letter_hops_to_itself():
    inputs = np.random.default_rng(0).integers(4, 6, size=(200, 9))
    inputs[:, 0] = np.arange(200) % 4
    assert khop.hop_targets(inputs).tolist() == [oracle(row) for row in inputs.tolist()]


def test_the_example_of_sanford_hsu_and_telgarsky():
    letters = [4 + "abcde".index(letter) for letter in "baebcabebdea"]
    last = khop.hop_targets(np.array([[1, *letters], [2, *letters]]))[:, -1]
    assert ["abcde"[letter - 4] for letter in last] == ["b", "c"]


def test_each_split_has_its_own_letters():
    drawn = splits(40)

    def shares(examples):
        return np.bincount(examples.inputs[:, 1:].ravel(), minlength=16) / (200 * 39)

    np.testing.assert_allclose(shares(drawn.train)[4:9], 0.2, atol=0.02)
    np.testing.assert_allclose(shares(drawn.others["ood/unseen_letters"])[9:14], 0.2, atol=0.02)
    np.testing.assert_allclose(shares(drawn.others["ood/three_letters"])[4:7], 1 / 3, atol=0.02)
    assert (np.diff(shares(drawn.others["ood/skewed_letters"])[4:10]) < -0.02).all()


def test_accuracy_is_by_hop_count_and_leaves_out_the_blank():
    examples = Examples(np.array([[0, 4, 5], [2, 4, 5]]), np.array([[15, 4, 5], [15, 14, 14]]))
    logits = np.log(17) * np.eye(16)[[[0, 4, 5], [15, 14, 5]]]
    scores = khop.khop_metrics(logits, examples)
    assert scores["accuracy"] == 0.75
    np.testing.assert_equal(list(scores["accuracy_by_hops"].values()), [1, np.nan, 0.5, np.nan])
    assert scores["cross_entropy"] == pytest.approx(np.log(32) - 4 / 6 * np.log(17))
    assert khop.KHOP.loss(logits, examples) == pytest.approx(scores["cross_entropy"])
