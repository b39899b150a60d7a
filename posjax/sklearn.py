"""scikit-learn estimators that train with `posjax.fit`. They need scikit-learn 1.6 or later."""

import numbers
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from scipy.special import softmax

from posjax.errors import InputError
from posjax.tasks.custom import Task
from posjax.training.fit import fit
from posjax.types import Array, Module, Values

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import Tags, check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "posjax.sklearn needs scikit-learn 1.6 or later: pip install 'scikit-learn>=1.6'"
    ) from error

__all__ = ["PositionalClassifier", "PositionalRegressor"]

# Keep inputs in float64, because posjax subtracts their mean before it casts them to float32.
_INPUT_CHECKS: Values = {"allow_nd": True, "dtype": np.float64}


class _Estimator(BaseEstimator):
    def __init__(
        self,
        *,
        model: str | Module = "positional",
        preset: str | None = None,
        num_layers: int | None = None,
        width: int | None = None,
        num_heads: int | None = None,
        max_steps: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        random_state: int | np.random.RandomState | None = 0,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.model = model
        self.preset = preset
        self.num_layers = num_layers
        self.width = width
        self.num_heads = num_heads
        # `posjax.fit` calls this setting `steps`. It has another name here, because scikit-learn
        # would mistake an estimator with a `steps` attribute for a Pipeline.
        self.max_steps = max_steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.random_state = random_state
        self.settings = settings

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags

    def _train(self, task: Task) -> None:
        chosen = self.get_params(deep=False)
        others = dict(chosen.pop("settings") or {})
        chosen |= {"steps": chosen.pop("max_steps"), "seed": _seed(chosen.pop("random_state"))}
        chosen = {name: value for name, value in chosen.items() if value is not None}
        if twice := chosen.keys() & others.keys():
            raise InputError(
                f"settings: {min(twice)!r} is also set by a parameter of the estimator; drop it"
            )
        keywords: Values = {"progress": False, **chosen, **others}
        self.predictor_ = fit(task, **keywords)

    def _outputs(self, x: Array) -> np.ndarray:
        check_is_fitted(self, "predictor_")
        x = validate_data(self, x, reset=False, **_INPUT_CHECKS)
        if x.ndim != self._input_ndim:
            raise InputError(f"X has {x.ndim} axes, but it had {self._input_ndim} in training")
        return self.predictor_(x).astype(np.float64)

    def _training_arrays(self, x: Array, y: Array, **checks: bool) -> tuple[np.ndarray, np.ndarray]:
        # At least two samples are needed, so that one can be held out for validation.
        x, y = validate_data(self, x, y, ensure_min_samples=2, **_INPUT_CHECKS, **checks)
        self._input_ndim = x.ndim
        return x, y


class PositionalRegressor(RegressorMixin, _Estimator):
    """A scikit-learn regressor that trains with `posjax.fit`.

    X is a table [samples, nodes], or an array [samples, nodes, features]. A *node* is one position
    that attention can read, such as a table's column. y is [samples], or [samples, outputs]. Any
    argument that is left as None gets the default that `posjax.fit` would choose.

    Args:
        model: "positional", a baseline such as "standard", or your own Flax module.
        preset: the name of a set of default settings, as in `posjax.fit`.
        num_layers: the number of blocks in the network.
        width: the number of features that each node has inside the network.
        num_heads: the number of attention heads.
        max_steps: the maximum number of training steps, which `posjax.fit` calls `steps`. Training
            stops sooner once the validation loss no longer improves.
        batch_size: the number of examples in each step.
        learning_rate: the peak learning rate.
        weight_decay: the decoupled weight decay.
        random_state: an integer, which is passed to `posjax.fit` as `seed`. With a NumPy
            `RandomState` or None, the seed is drawn at random.
        settings: any other keywords of `posjax.fit`, such as `{"optimizer": "adam"}`.

    Attributes:
        predictor_: the trained `posjax.Predictor`, with its history and results.
        n_features_in_: the number of nodes.
        feature_names_in_: the names of X's columns, if it was a DataFrame.

    Example:
        >>> from sklearn.model_selection import GridSearchCV
        >>> search = GridSearchCV(PositionalRegressor(), {"num_layers": [2, 4]})
    """

    def fit(self, X: Array, y: Array, sample_weight: Array = None) -> Self:
        """Trains a new model. `sample_weight` is as in `Task.from_arrays`."""
        x, y = self._training_arrays(X, y, multi_output=True, y_numeric=True)
        targets = np.asarray(y, np.float64)  # `fit` would treat booleans as classes.
        self._train(Task.from_arrays(x, targets, per_example=True, sample_weight=sample_weight))
        return self

    def predict(self, X: Array) -> np.ndarray:
        """Returns the predictions: [samples] or [samples, outputs], like y in training."""
        return self._outputs(X)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class PositionalClassifier(ClassifierMixin, _Estimator):
    """A scikit-learn classifier that trains with `posjax.fit`.

    X is a table [samples, nodes], or an array [samples, nodes, features]. A *node* is one position
    that attention can read, such as a table's column. y has one label for each sample. Any argument
    that is left as None gets the default that `posjax.fit` would choose.

    Args:
        model: "positional", a baseline such as "standard", or your own Flax module.
        preset: the name of a set of default settings, as in `posjax.fit`.
        num_layers: the number of blocks in the network.
        width: the number of features that each node has inside the network.
        num_heads: the number of attention heads.
        max_steps: the maximum number of training steps, which `posjax.fit` calls `steps`. Training
            stops sooner once the validation loss no longer improves.
        batch_size: the number of examples in each step.
        learning_rate: the peak learning rate.
        weight_decay: the decoupled weight decay.
        random_state: an integer, which is passed to `posjax.fit` as `seed`. With a NumPy
            `RandomState` or None, the seed is drawn at random.
        settings: any other keywords of `posjax.fit`, such as `{"optimizer": "adam"}`.

    Attributes:
        classes_: the labels, in sorted order.
        predictor_: the trained `posjax.Predictor`, with its history and results. Its logits are in
            the order of `classes_`.
        n_features_in_: the number of nodes.
        feature_names_in_: the names of X's columns, if it was a DataFrame.

    Example:
        >>> from sklearn.decomposition import PCA
        >>> from sklearn.pipeline import make_pipeline
        >>> pipeline = make_pipeline(PCA(8), PositionalClassifier(max_steps=1000))
    """

    def fit(self, X: Array, y: Array, sample_weight: Array = None) -> Self:
        """Trains a new model. `sample_weight` is as in `Task.from_arrays`."""
        x, y = self._training_arrays(X, y)
        check_classification_targets(y)
        classes = np.unique(y)
        if len(classes) < 2:
            raise InputError("y has only one class, and a classifier needs at least two")
        task = Task.from_arrays(
            x, y, num_classes=len(classes), per_example=True, sample_weight=sample_weight
        )
        self._train(task)
        self.classes_ = classes
        return self

    def predict(self, X: Array) -> np.ndarray:
        """Returns the likeliest label of each sample."""
        likeliest = self._outputs(X).argmax(axis=-1)
        return self.classes_[likeliest]

    def predict_proba(self, X: Array) -> np.ndarray:
        """Returns the probabilities [samples, classes], in the order of `classes_`."""
        return softmax(self._outputs(X), axis=-1)


def _seed(random_state: int | np.random.RandomState | None) -> int:
    """Returns the seed. An integer is used as it is, so that the results match `posjax.fit`."""
    if isinstance(random_state, numbers.Integral) and 0 <= int(random_state) < 2**31:
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))
