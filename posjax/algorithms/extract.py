"""`extract`, which turns a looped model's weights into an algorithm."""

import dataclasses

import jax
from numpy.typing import ArrayLike

from posjax.algorithms.algorithm import Algorithm, ListAlgorithm
from posjax.algorithms.registry import family_named
from posjax.errors import InputError, named
from posjax.predictor import Predictor, parts_of
from posjax.tasks.specs import ArraySpec


def extract(predictor: Predictor, inputs: ArrayLike | None = None) -> Algorithm:
    """Returns the algorithm that a looped model has learned, using only its weights.

    Call the result on a list or a graph of any size, or print it as code. Its method `protocol(n)`
    returns the algorithm as a parallel program for inputs of size n, which `compile_protocol`
    accepts. If no algorithm can be extracted from the model, `extract` raises ValueError with the
    reason.

    Args:
        predictor: from `fit(task, model="looped")`.
        inputs: sample inputs [count, n]. They matter only for a partner network (a looped model in
            which each node reads one other node per step), which must agree with the extracted
            algorithm on them. By default they are random. Pass your own if the model was trained on
            only some strings or values.

    Example:
        >>> import posjax
        >>> predictor = posjax.fit("cummin", model="looped")  # doctest: +SKIP
        >>> extract(predictor)([3, 4, 1]).tolist()  # doctest: +SKIP
        [3.0, 3.0, 1.0]
    """
    if not isinstance(predictor, Predictor):
        raise InputError(f"predictor must be from fit or load, got {type(predictor).__name__}")
    (model, origin), params = parts_of(predictor), predictor.variables["params"]
    if model.architecture is None:
        raise InputError(
            f"no algorithm can be read from this model ({origin.title}): "
            f"only from one of {named('model', 'looped')} with its default block"
        )
    family = family_named(model.architecture["family"])
    try:
        algorithm = family.read(model, jax.device_get(params), inputs)
    except InputError as error:
        raise InputError(f"no algorithm can be read from this model: {error}") from None
    if isinstance(algorithm, ListAlgorithm) and isinstance(model.spec, ArraySpec):
        return dataclasses.replace(algorithm, limits=model.spec.item_limits)
    return algorithm
