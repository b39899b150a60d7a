import jax
import numpy as np
import optax

from posjax.optim.stacks import Stacking, on_stacks
from posjax.trees import stack
from support import random_normal, relative_distance

TREE = {
    **{
        f"layer_{index}": {"a": random_normal(index, 2, 3), "b": random_normal(20 + index, 2, 3)}
        for index in range(12)
    },
    "half": random_normal(40, 2, 3).astype(np.float16),
    "large": [random_normal(41, 100, 100), random_normal(42, 100, 100)],
    "scalar": np.float32(2),
}


def assert_same(tree, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), tree, expected)


def test_small_arrays_of_one_shape_and_dtype_share_a_stack():
    stacks = Stacking(TREE).stack(TREE)
    assert sorted(len(array) for array in stacks.values()) == [1, 1, 1, 1, 24]


def test_both_ways_of_unstacking_give_the_tree_back():
    stacking = Stacking(TREE)
    for unstack in (stacking.unstack, jax.jit(stacking.unstack_by_role)):
        assert_same(jax.device_get(unstack(stacking.stack(TREE))), TREE)


def test_axes_in_front_are_kept():
    stacking, seeds = Stacking(TREE), stack([TREE, jax.tree.map(np.negative, TREE)])
    assert_same(stacking.unstack(stacking.stack(seeds)), seeds)


def test_a_part_on_stacks_does_what_it_does_on_the_tree():
    clip, layers = optax.clip_by_global_norm(1.0), [TREE["layer_0"], TREE["large"]]
    ours, plain = (jax.jit(part.update)(layers, ())[0] for part in (on_stacks(clip), clip))
    assert relative_distance(ours, plain) < 1e-6
