"""`ArrayTask`: a task made of a user's own examples, which it splits and standardises."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from posjax.config.tasks import ArraySettings
from posjax.errors import InputError, named
from posjax.tasks.arrays.holdout import hold_out
from posjax.tasks.arrays.ridge import Ridge, fit_ridge
from posjax.tasks.arrays.scaling import Scaling, Spread, may_be_ids
from posjax.tasks.base import BaseTask
from posjax.tasks.examples import Examples, Splits, StoredData
from posjax.tasks.metrics import mean_loss
from posjax.tasks.specs import ArraySpec, InputSpec, answer_places
from posjax.types import Array, Json, Values

_PROBED_EXAMPLES = 1000


class _Prepared(NamedTuple):
    scaling: Scaling
    splits: Splits  # With the scaling applied.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ArrayTask(BaseTask):
    """A task whose examples are a user's arrays, instead of being sampled.

    `splits` returns the examples as the network reads them, after any standardisation. The metrics
    are nevertheless in the user's original units.

    Attributes:
        source: when fine-tuning, the input spec of the starting model. Its scaling is reused if it
            suits the new examples.
        memo: a cache of splits and scalings, which all copies of the task share.
    """

    has_own_data = True

    stored: StoredData = dataclasses.field(repr=False)
    settings: ArraySettings = dataclasses.field(default_factory=ArraySettings, repr=False)
    source: InputSpec | None = dataclasses.field(default=None, repr=False)
    memo: dict[object, Any] = dataclasses.field(default_factory=dict, repr=False)

    def facts(self, choices: Values) -> Values:
        """Returns the settings that the data determines.

        If the examples vary in length, the user may choose an `n` larger than the longest example.
        """
        facts = self.stored.settings
        room = choices.get("n", 1) if facts["variable_length"] else 1
        return facts | {"n": max(facts["n"], room)}

    def sizes(self, values: Values) -> Values:
        train, validation, *_ = self._split(values.get("holdout"))
        return {"train_samples": len(train.inputs), "eval_samples": len(validation.inputs)}

    @property
    def spec(self) -> ArraySpec:
        return ArraySpec.of(self.settings, scaling=self._prepared.scaling)

    def splits(self, seed: int) -> Splits:
        return self._prepared.splits

    @property
    def inputs_need_scaling(self) -> bool:
        return not self._spreads[0].is_of_unit_size

    @property
    def targets_need_scaling(self) -> bool:
        return not (self.stored.settings["num_classes"] or self._spreads[1].is_of_unit_size)

    @property
    def inputs_may_be_ids(self) -> bool:
        return may_be_ids(self.stored.read().train.inputs, self._spreads[0])

    @property
    def follows_a_trend(self) -> bool:
        """Whether the mean of each example's input values explains most of the data's variance.

        Subtracting that mean must remove over three quarters of the variance of the inputs, and
        also of the targets. That is typical of windows cut from a time series with a trend.
        """
        facts, (x, y, *_) = self.stored.settings, self.stored.read().train
        if facts["num_classes"] or facts["variable_length"] or (facts["in_features"] or 1) > 1:
            return False
        x, y = (np.float64(each).reshape(len(each), -1) for each in (x, y))
        level = x.mean(axis=1, keepdims=True)
        return x.shape[1] > 1 and all(
            np.var(each - level, axis=0).sum() < np.var(each, axis=0).sum() / 4 for each in (x, y)
        )

    @property
    def has_other_lengths(self) -> bool:
        """Whether some held-out examples have a different length from the training examples."""
        splits = self.stored.read()
        return len({part.inputs.shape[1] for part in (splits.train, *splits.held_out.values())}) > 1

    def training_loss(self, outputs: Array, batch: Examples) -> jax.Array:
        loss, share = self.loss(outputs, batch), self.settings.label_smoothing
        if not (share and self.settings.num_classes):
            return loss
        logits = self.spec.scaling.outputs(outputs, batch.inputs)
        of_all_classes = mean_loss(-jax.nn.log_softmax(logits), self._padding(batch), batch.weights)
        return (1 - share) * loss + share * of_all_classes

    def baselines(self) -> dict[str, Json]:
        """Scores two baselines: the best constant prediction, and a ridge regression.

        They are scored on each held-out split whose inputs have the training length n.
        """
        splits, spec = self.splits(0), self.spec
        ridge, scaling = self._ridge(splits.train), spec.scaling
        rules = {"constant": Scaling(bias=ridge.constant)}
        if ridge.weights is not None:
            rules["linear"] = Scaling(weights=ridge.weights, bias=ridge.bias)

        def score(rule: Scaling, examples: Examples) -> Json:
            # `metrics` expects raw network outputs. So invert the scaling, to find the outputs that
            # would give the baseline's predictions.
            z, zeros = examples.inputs, np.zeros((len(examples.inputs), *spec.output_shape(spec.n)))
            gap = rule.outputs(zeros, z) - scaling.outputs(zeros, z)
            return self.metrics(gap if scaling.gain is None else gap / scaling.gain, examples)

        held_out = {k: v for k, v in splits.held_out.items() if v.inputs.shape[1] == spec.n}
        return {
            name: {path: score(rule, examples) for path, examples in held_out.items()}
            for name, rule in rules.items()
        }

    @functools.cached_property
    def _spreads(self) -> tuple[Spread, Spread]:
        return self._measure(self.stored.read().train)

    @property
    def _prepared(self) -> _Prepared:
        settings = self.settings
        matching = settings.matched_by_name, settings.column_order
        key = settings.holdout, settings.n, *matching, *settings.scalings.values()
        if key not in self.memo:
            splits = self._split(settings.holdout).map(Examples.with_unit_mean_weights)
            if settings.variable_length:
                splits = splits.map(lambda part: part.padded(settings.n, settings.per_example))
            in_order = ArraySpec.of(settings).in_network_order
            splits = splits.map(lambda part: part._replace(inputs=in_order(part.inputs)))
            scaling = self._inherited(splits.train) or self._fit(splits.train)
            self.memo[key] = _Prepared(scaling, splits.map(scaling.examples))
        return self.memo[key]

    def _split(self, share: float | None) -> Splits:
        splits, facts = self.stored.read(), self.stored.settings
        if share is None or not self.stored.holds_out:
            return splits
        if share not in self.memo:
            both = jax.tree.map(lambda *parts: np.concatenate(parts), *splits[:2])
            by_class = bool(facts["num_classes"] and facts["per_example"])
            self.memo[share] = Splits(*hold_out(both, share, by_class), *splits[2:])
        return self.memo[share]

    def _measure(self, train: Examples) -> tuple[Spread, Spread]:
        facts = self.stored.settings
        lengths = train.lengths if facts["variable_length"] else None
        by_column = False if facts["variable_length"] or self.has_other_lengths else None
        of_inputs = Spread.of(train.inputs, lengths, by_column, train.weights)
        if facts["per_example"]:
            return of_inputs, Spread.of(train.targets, None, by_column=True, weights=train.weights)
        return of_inputs, Spread.of(train.targets, lengths, by_column, train.weights)

    def _fit(self, train: Examples, inputs_like: Scaling | None = None) -> Scaling:
        """Fits the scaling that the settings ask for.

        If `inputs_like` is given, its input mean and deviation are reused, and only the scaling of
        the outputs is fitted.
        """
        settings = self.settings
        if not any(settings.scalings.values()):
            return Scaling()
        of_inputs, of_targets = self._measure(train)
        # Standardise by the spread that remains after each example's mean is removed.
        if settings.detrend:
            left = train.inputs - train.inputs.mean(axis=1, keepdims=True)
            shared_spread = functools.partial(
                Spread.of, lengths=None, by_column=False, weights=train.weights
            )
            of_inputs = Spread(shared_spread(train.inputs).mean, shared_spread(left).deviation)
        if inputs_like is not None:
            of_inputs = Spread(inputs_like.mean, inputs_like.deviation)
        # An empty `Scaling` is not saved, but loading a run expects a saved scaling whenever any of
        # `settings.scalings` is on. So if the inputs are not standardised, start from a gain of 1,
        # which has no effect.
        scaling = (
            Scaling(*of_inputs) if settings.standardize_inputs else Scaling(gain=np.float32(1))
        )
        of_inputs_only = scaling
        if scales_targets := settings.standardize_targets and not settings.num_classes:
            mean, gain = of_targets.mean, np.float32(of_targets.deviation)
            constant = {"origin": mean} if of_targets.is_lost_in_float32 else {"bias": mean}
            scaling = scaling._replace(gain=gain, **constant)
        train = scaling.examples(train)
        few = train.rows(slice(_PROBED_EXAMPLES))
        if not self.loss_is_least_at_targets(few, of_targets.deviation):
            return of_inputs_only
        if settings.linear_path and self.has_other_lengths:
            raise InputError(f"{named('linear_path', True)}: needs all splits of one length")
        if settings.linear_path and (ridge := self._ridge(train)).weights is not None:
            scaling = scaling._replace(weights=np.float32(ridge.weights), bias=ridge.bias)
            # The network learns only the residuals of the ridge regression, so set the gain to the
            # size of those residuals.
            if scales_targets:
                shared = tuple(np.flatnonzero(np.equal(gain.shape, 1)))
                errors = np.sqrt(np.mean(ridge.errors**2, axis=shared, keepdims=True))
                scaling = scaling._replace(gain=np.float32(np.clip(errors, 1e-6 * gain, gain)))
        return scaling._replace(bias=None if scaling.bias is None else np.float32(scaling.bias))

    def _inherited(self, train: Examples) -> Scaling | None:
        """Returns the starting model's scaling, if it also roughly standardises these examples."""
        if (scaling := self._sources_scaling(train)) is None:
            return None
        few = scaling.examples(train.rows(slice(_PROBED_EXAMPLES)))
        sizes = [] if scaling.mean is None or self.settings.detrend else [few.inputs]
        if self.settings.standardize_targets and not self.settings.num_classes:
            sizes.append(scaling.network_targets(few))
        return scaling if all(np.median(np.abs(each)) < 10 for each in sizes) else None

    def _sources_scaling(self, train: Examples) -> Scaling | None:
        """Returns the starting model's scaling, adapted to this task's classes or target columns.

        Returns None if there is no starting model, or if its spec is incompatible with this task's.
        """
        source, spec = self.source, ArraySpec.of(self.settings)
        if not isinstance(source, ArraySpec):
            return None
        if not self.settings.matched_by_name:
            return source.scaling if source == spec else None
        if source.columns and spec.columns and set(source.columns) != set(spec.columns):
            return None
        places = answer_places(source, spec)
        if places is not None and not (source.answer_shape and spec.answer_shape):
            # Here each target column is a node. The nodes share one scaling, so it cannot be
            # rearranged by column.
            return None
        names = ["columns", "column_order", "labels"]
        names += [] if places is None else ["num_classes", "out_features"]
        if dataclasses.replace(source, **{name: getattr(spec, name) for name in names}) != spec:
            return None
        if places is None or source.scaling.changes_nothing:
            return source.scaling
        old, fresh = source.scaling, self._fit(train, inputs_like=source.scaling)
        if (places < 0).all() or [it is None for it in old] != [it is None for it in fresh]:
            return fresh
        if spec.num_classes and old.weights is not None:
            # `fit_ridge` multiplies its outputs by a constant to make logits, and the logits sum to
            # that constant. The old and the new regression may have different constants, so rescale
            # the new classes' logits to match the old constant. Otherwise a new class could
            # outscore an old class on the old class's own examples.
            ratio = np.float32(abs(old.bias.sum() / fresh.bias.sum()))
            fresh = fresh._replace(weights=ratio * fresh.weights, bias=ratio * fresh.bias)
        return old.with_answers(places, fresh)

    def _ridge(self, train: Examples) -> Ridge:
        padded_targets = self.settings.variable_length and not self.settings.per_example
        return fit_ridge(train, self.settings.num_classes, padded_targets)
