"""`Predictor`: a model with its weights, which users call on their own inputs."""

import copy
import os
import pickle
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from posjax.errors import InputError
from posjax.models.base import Model
from posjax.models.exporting import PLATFORMS, export_for_any_batch
from posjax.models.looped.base import LONGEST
from posjax.paths import as_path
from posjax.storage.pickling import pickled
from posjax.storage.saved import Origin, write_saved
from posjax.tasks.numbers import is_traced, real_nodes
from posjax.tasks.specs import Query
from posjax.types import Array, Json, Params, Variables

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Predictor:
    """A model with its weights, as `fit`, `load` and `theory.exact_model` return it.

    The weights were either trained, or compiled from an algorithm by `posjax.theory`.

    Attributes:
        model: the Flax module, which you can run as `model.apply(variables, x)`. If you trained an
            NNX instance, this is a trained copy of it, which you run as `model(x)`.
        variables: the module's weights, and any state such as batch statistics.
        history: the rows of `metrics.jsonl`, with one dict for every `log_every` steps.
        results: the contents of `results.json`, with the scores under "metrics". It is None for a
            model that has not been scored, such as that of an unfinished run.

    Example:
        >>> import posjax
        >>> predictor = posjax.theory.exact_model("cumsum", 3)
        >>> isinstance(predictor, posjax.Predictor)
        True
    """

    def __init__(self, model: Model, params: Params, origin: Origin) -> None:
        self._model, self._origin = model, origin
        self._expose(params)
        self.history: list[Json] = origin.history
        self.results: Json | None = origin.results

    def __call__(self, values: Array, lengths: Array = None) -> Array:
        """Returns the outputs for one input or a batch. For classification, these are logits.

        A batch may have any number of leading axes. The result is a NumPy array, except under
        `jit`, `grad` or `vmap`. Under those transformations the inputs cannot be validated, so an
        invalid input gives NaN or infinity instead of an error.

        Args:
            values: the input, shaped like the task's inputs. A model that was trained on different
                lengths also takes a list of inputs, and then returns a list.
            lengths: for such a model, the length of each input in a padded batch. Outputs past
                these lengths are zero.

        Example:
            >>> import posjax
            >>> predictor = posjax.theory.exact_model("cumsum", 3)
            >>> predictor([3, 1, 2]).round(3).tolist()
            [3.0, 4.0, 6.0]
            >>> jax.grad(lambda x: predictor(x).sum())(np.float32([1, 2, 3])).round().tolist()
            [3.0, 2.0, 1.0]
        """
        query = self._read(values, lengths)
        outputs = self._model.predict(self._params, query.inputs, query.lengths)
        scaling = self._model.spec.scaling
        outputs = scaling.absolute(scaling.outputs(outputs, query.inputs))
        padded = query.lengths is not None and not self._model.spec.per_example
        if padded:
            where = outputs.__array_namespace__().where
            outputs = where(real_nodes(query.lengths, outputs), outputs, 0)
        outputs = self._model.vetted(self._params, query.inputs, outputs)
        if padded and query.ragged:
            return [row[:length] for row, length in zip(outputs, query.lengths, strict=True)]
        return outputs.reshape(query.shape + outputs.shape[1:])[()]

    def predict(self, values: Array, lengths: Array = None) -> Array:
        """Returns the label of the most likely class.

        For a regression model, this is the same as calling the predictor.

        Args:
            values: one input or a batch, as in `__call__`.
            lengths: the length of each input in a padded batch, as in `__call__`.

        Example:
            >>> import posjax
            >>> x = np.random.default_rng(0).normal(size=(100, 2))
            >>> y = np.where(x[:, 0] > x[:, 1], "falls", "rises")
            >>> predictor = posjax.fit((x, y), steps=5, progress=False)
            >>> predictor.predict([[0, 1], [1, 0]]).tolist()
            ['rises', 'falls']
        """
        outputs, classes = self(values, lengths), self.classes
        if classes is None:
            return outputs
        table = _as_jax_array(classes) if is_traced(outputs) else classes
        return jax.tree.map(lambda logits: table[logits.argmax(axis=-1)], outputs)

    def predict_proba(self, values: Array, lengths: Array = None) -> Array:
        """Returns the probability of each class, in the order of `classes`.

        Args:
            values: one input or a batch, as in `__call__`.
            lengths: the length of each input in a padded batch, as in `__call__`.

        Example:
            >>> import posjax
            >>> x = np.random.default_rng(0).normal(size=(100, 2))
            >>> predictor = posjax.fit((x, x[:, 0] > x[:, 1]), steps=5, progress=False)
            >>> predictor.classes.tolist(), predictor.predict_proba([0, 1]).round().tolist()
            ([False, True], [1.0, 0.0])
        """
        if self.classes is None:
            raise InputError("this model answers with numbers, and has no classes")
        chances = jax.tree.map(jax.nn.softmax, self(values, lengths))
        return chances if is_traced(chances) else jax.tree.map(np.array, chances)

    def attention(self, values: Array) -> np.ndarray:
        """Returns the attention weights [layers, heads, N, N] for one input.

        Entry [i, j] of each matrix is the weight that node i gives node j. A node is a position in
        the network's input, so N also counts any extra node that the model adds to a list.

        Args:
            values: one input. A positional model's attention weights depend only on the input's
                length, and not on its values.

        Example:
            >>> import posjax
            >>> posjax.theory.exact_model("cumsum", 4).attention([3, 1, 2, 5]).shape
            (2, 1, 5, 5)
        """
        query = self._read(values)
        if query.shape:
            raise InputError("expected one list, graph or prompt, not a batch")
        return self._model.attention(self._params, query.inputs, query.lengths)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Saves the predictor with its history and results, for `posjax.load(folder)`.

        Args:
            folder: a local or `gs://` folder. A folder that holds a training run is always refused.
            overwrite: whether to replace what the folder already holds: another saved predictor, or
                files of yours that have the same names as the files being written.

        Example:
            >>> import posjax, tempfile
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     posjax.theory.exact_model("sort", 3).save(folder)
            ...     posjax.load(folder)([3, 1, 2]).round(3).tolist()
            [1.0, 2.0, 3.0]
        """
        params = jax.device_get(self._params)
        write_saved(
            folder,
            parts_of(self)[1],
            params,
            self._model.architecture,
            self._model.all_files,
            overwrite,
        )

    def plot(self, *baselines: "Predictor", of: str = "loss") -> "Figure":
        """Returns a Matplotlib figure, which a notebook displays and `savefig` stores.

        Args:
            *baselines: other predictors to draw in the same figure.
            of: what to plot. "loss" is the loss against the training step. "scale" and "length" are
                the test error against the inputs' scale and length. "attention" is the attention
                maps on a typical input.

        Example:
            >>> import posjax
            >>> predictor = posjax.fit("cumsum", n=2, num_layers=1, steps=500, progress=False)
            >>> predictor.plot().axes[0].get_xlabel()
            'step'
        """
        from posjax.reporting import figures  # Matplotlib is slow to import.

        if not all(isinstance(baseline, Predictor) for baseline in baselines):
            raise InputError("baselines must be predictors; pick the curves with of=")
        if of == "attention":
            if baselines:
                raise InputError("of='attention': draws one predictor; drop the baselines")
            example, params = self._model.spec.example(), self._params
            weights, on_zeros = (
                self._model.attention(params, inputs)
                for inputs in (example, jax.tree.map(np.zeros_like, example))
            )
            which = "" if np.allclose(weights, on_zeros) else ", on one random input"
            title, layers = self._origin.title + which, self._model.layer_names(params)
            return figures.attention_figure(weights, title, layers)
        origins = [parts_of(predictor)[1] for predictor in (self, *baselines)]
        return figures.curves_figure(of, origins, self._model.spec.size_label)

    def export(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        length: int | None = None,
        platforms: Sequence[str] = PLATFORMS,
    ) -> jax.export.Exported:
        """Exports the model and its weights as a `jax.export` program, which runs without posjax.

        The program takes a float32 batch of any size. If the model was trained on inputs of
        different lengths, the program also takes their int32 `lengths`. If `posjax.theory` compiled
        the model from a protocol (an algorithm in which nodes exchange messages in rounds), the
        program takes one batch for each of the protocol's inputs, and stacks the outputs on a last
        axis. If float32 is too coarse for the data, as it is for timestamps, the program takes
        float64 and needs `jax.enable_x64`.

        Args:
            path: a file to write the program to, which `jax.export.deserialize` can read back.
            length: the length of the program's inputs. By default it is the training length, except
                that the program takes any length if the model is an exact algorithm on lists.
            platforms: the platforms that the program must run on.

        Example:
            >>> import posjax
            >>> program = posjax.theory.exact_model("sort", 3).export()
            >>> program.call(np.float32([[3, 1, 2]])).round().tolist()
            [[1.0, 2.0, 3.0]]
        """
        inputs = self._model.spec.example()
        if not isinstance(inputs, np.ndarray):
            raise InputError(
                "this model reads text or a pair, and an exported program takes one array"
            )
        is_open = length is None and not self._is_inexact
        longest = LONGEST if is_open and self._model.has_open_length(self._params) else None
        length = inputs.shape[1] if length is None else length
        self._model.check_length(length)
        scaling = self._model.spec.scaling
        precise = scaling.needs_float64 or scaling.origin is not None
        shape = 1, *self._model.spec.input_shape(length)
        batch = [np.zeros(shape, np.float64 if precise else np.float32)]
        if self._model.spec.variable_length:
            batch.append(np.full(1, length, np.int32))
        function, batch = self._program(batch)
        with jax.enable_x64(precise):
            exported = export_for_any_batch(function, (), batch, platforms, longest)
        if path is not None:
            as_path(path).write_bytes(bytes(exported.serialize(vjp_order=1)))
        return exported

    @property
    def classes(self) -> np.ndarray | None:
        """The class labels, in the order of the logits. It is None for a regression model."""
        return self._model.spec.classes

    @property
    def variable_length(self) -> bool:
        """Whether the model was trained on lists of different lengths."""
        return self._model.spec.variable_length

    @property
    def pad_with_max(self) -> bool:
        """Whether a fixed-length model accepts a shorter list by padding it with its maximum."""
        return getattr(self._model.spec, "pad_with_max", False)

    @property
    def operations(self) -> tuple[str, ...]:
        """The operations, such as "min", that the model's training prompts asked for.

        The tuple is empty unless the model was trained on a mixed-type task, whose inputs are text
        prompts about named values.
        """
        return getattr(self._model.spec, "operations", ())

    def __repr__(self) -> str:
        size = self._model.count_parameters(self._params)
        return f"<Predictor: {self._origin.title}, {size:,} parameters>"

    def __getstate__(self) -> bytes:
        """Pickles every attribute except `model`, which may refer back to this predictor.

        `__setstate__` rebuilds `model`.
        """
        return pickled({k: v for k, v in vars(self).items() if k != "model"})

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))
        self._expose(self._params)

    def __copy__(self) -> Self:
        """Makes a shallow copy.

        The default `copy.copy` would call `__getstate__`, which fails if the weights are traced.
        """
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        return copied

    def _expose(self, params: Params) -> None:
        """Sets the attributes `model` and `variables`."""
        self.model, self.variables = self._model.unpacked(jax.device_put(params))
        if self._model.spec.wraps_the_network:
            self.model = ScaledModule(self.model, self)

    @property
    def _params(self) -> Params:
        return self._model.packed(self.variables)

    @property
    def _is_inexact(self) -> bool:
        return self._origin.seed in (self.results or {}).get("inexact_seeds", ())

    def _program(self, batch: list[np.ndarray]) -> tuple[Callable[..., jax.Array], list[Array]]:
        """Returns the function that `export` traces, and its arguments for this batch."""
        return self, batch

    def _read(self, values: Array, lengths: Array = None) -> Query:
        if lengths is not None and not self._model.takes_mixed_lengths:
            raise InputError("lengths: this model was not trained on lists of different lengths")
        query = self._model.read(self._params, values, lengths)
        self._model.check_length(length := self._model.spec.size_of(query.inputs))
        if self._is_inexact:
            settings = self._origin.settings
            if length > (tested := max([settings["n"], *settings["lengths"]])):
                warnings.warn(
                    f"this model is not exact, and was tested on sizes up to {tested:,}; at "
                    f"{length:,} it may be far less accurate than its results say",
                    stacklevel=3,
                )
        return query


class ScaledModule:
    """Wraps a module with its input and output scaling, so that it works in the user's units.

    Attributes:
        module: the network itself, whose inputs and outputs are scaled values.
    """

    def __init__(self, module: Any, predictor: Predictor) -> None:
        self.module, self._predictor = module, predictor

    def __call__(self, values: Array, lengths: Array = None) -> Array:
        return self._predictor(values, lengths)

    def apply(self, variables: Variables, values: Array, lengths: Array = None) -> Array:
        with_these = copy.copy(self._predictor)
        with_these.variables = variables
        return with_these(values, lengths)


def _as_jax_array(labels: np.ndarray) -> jax.Array:
    """Converts labels to a JAX array. Refuses any that JAX cannot hold or would truncate."""
    if labels.dtype.kind in "biuf":
        narrowed = labels.astype(jax.dtypes.canonicalize_dtype(labels.dtype))
        if ((narrowed == labels) | (labels % 1 != 0)).all():
            return jnp.asarray(narrowed)
    raise InputError(
        f"no JAX array holds the labels {labels.tolist()[:5]}, so under a transformation take the "
        "argmax of a call, and look it up in `classes` afterwards"
    )


def parts_of(predictor: Predictor) -> tuple[Model, Origin]:
    """Returns a predictor's private `Model` and `Origin`, for use inside posjax only."""
    origin = predictor._origin._replace(history=predictor.history, results=predictor.results)
    return predictor._model, origin
