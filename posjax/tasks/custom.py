"""The public `Task`, which is made from a user's function, arrays, automaton or path problem."""

from collections.abc import Callable, Mapping

import numpy as np

from posjax.errors import InputError
from posjax.tasks.arrays.reader import TRAIN, VALIDATION, Reader, named_tests
from posjax.tasks.arrays.task import ArrayTask
from posjax.tasks.automata import AutomatonTask
from posjax.tasks.base import BaseTask
from posjax.tasks.custom_scores import Score
from posjax.tasks.functions import FunctionTask, name_of
from posjax.tasks.graphs.task import GraphTask, Paths, Sampler
from posjax.tasks.pairs.task import SequencePairTask
from posjax.types import Array


class Task(BaseTask):
    """A problem for `fit`: its examples, its loss and its metrics.

    Make one with a `from_` method, such as `Task.from_function`. The loss is the mean squared
    error, or for classes the cross-entropy, unless you give your own.

    Example:
        >>> task = Task.from_function(lambda values: values.argmax(), num_classes=8)
    """

    @staticmethod
    def from_function(
        f: Callable[[np.ndarray], Array],
        *,
        sampler: Callable[[np.random.Generator, int, int], Array] | None = None,
        num_symbols: int | None = None,
        num_classes: int | None = None,
        per_example: bool | None = None,
        scale_equivariant: bool | None = None,
        tests: Mapping[str, Array] | None = None,
        loss: Score | None = None,
        metrics: Mapping[str, Score] | None = None,
    ) -> "Task":
        """The task of imitating a function, on inputs that are drawn at random.

        Args:
            f: maps one input, a NumPy array, either to one number or to a target for each node. A
                node is one position of the input, such as one item of a list.
            sampler: `sampler(rng, count, n)` returns inputs [count, n] or [count, n, d], drawn with
                the NumPy generator `rng`. By default the inputs are lists of values in [-2, 2].
            num_symbols: if given, the inputs are strings of symbols from 0 to `num_symbols - 1`.
            num_classes: if given, the targets are classes from 0 to `num_classes - 1`.
            per_example: whether there is one target for the whole input, instead of one for each
                node. It defaults to True if `f` returns one number. Pass True if `f` returns a
                vector that describes the whole input.
            scale_equivariant: declares that f(c x) = c f(x) for every c > 0, as the decorator
                `posjax.scale_equivariant` does.
            tests: a dict from names to batches of inputs, on which the trained model is also
                scored.
            loss: as in `from_arrays`.
            metrics: as in `from_arrays`.

        Example:
            >>> def digits(rng, count, n):
            ...     return rng.integers(10, size=(count, n))
            >>> task = Task.from_function(lambda x: x.sum() % 2, sampler=digits, num_classes=2)
        """
        return CustomFunction.of(
            f,
            scale_equivariant,
            sampler=sampler,
            num_symbols=num_symbols,
            declared={"num_classes": num_classes, "per_example": per_example},
            tests=named_tests(tests),
            custom_loss=loss,
            custom_metrics=metrics,
        )

    @staticmethod
    def from_arrays(
        x: Array,
        y: Array,
        *,
        num_classes: int | None = None,
        per_example: bool | None = None,
        lengths: Array = None,
        sample_weight: Array = None,
        validation: tuple[Array, ...] | None = None,
        tests: Mapping[str, tuple[Array, ...]] | None = None,
        loss: Score | None = None,
        metrics: Mapping[str, Score] | None = None,
    ) -> "Task":
        """The task of predicting y from x.

        In the shapes below, S is the number of examples, and N is the number of nodes (positions)
        in an example. A node has d input features, and a target has k values.

        Args:
            x: [S, N] or [S, N, d], or a list of examples of different lengths. A DataFrame's
                columns are remembered, and later matched by name.
            y: [S, N] or [S, N, k] for a target at each node, or [S] or [S, k] for one target per
                example. Strings, booleans and pandas Categoricals are treated as class labels.
            num_classes: if given, the numbers in y are classes. They may count from 0, count from
                1, or be one-hot.
            per_example: whether y has one target for each example, instead of one for each node. It
                defaults to True unless the second axis of y has length N, so pass True if k happens
                to equal N.
            lengths: [S], the length of each example, if x and y are padded. The padding is ignored.
            sample_weight: [S], how much each example counts in the loss, the standardisation, the
                baselines and the scores. Only the ratios between weights matter, and a weight of
                zero leaves an example out.
            validation: `(x, y)`, `(x, y, lengths)` or `(x, y, lengths, sample_weight)`, where
                `lengths` may be None. By default, a tenth of the examples in x and y is held out
                for validation.
            tests: named test sets to score the trained model on, each in the same form as
                `validation`.
            loss: `loss(outputs, targets)`, written with `jax.numpy`, such as `optax.huber_loss`. It
                is called on a batch, and its result is averaged. Class targets are passed as
                indices from 0, or as one-hot rows if the loss fails on indices.
            metrics: extra scores by name. Each is called as `metric(outputs, targets)` on a whole
                split, in NumPy. A metric with scikit-learn's parameter names, such as `y_true` and
                `y_pred`, is called as scikit-learn would call it, with your own class labels.

        Example:
            >>> x = np.random.default_rng(0).normal(size=(500, 6, 3))
            >>> task = Task.from_arrays(x, x[:, 0].argmax(axis=-1), num_classes=3)
        """
        parts = {TRAIN: (x, y, lengths, sample_weight), **named_tests(tests)}
        if validation is not None:
            parts[VALIDATION] = validation
        stored = Reader(num_classes, per_example, custom_loss=loss is not None).stored(parts)
        return CustomArrays(stored=stored, custom_loss=loss, custom_metrics=metrics)

    @staticmethod
    def from_automaton(transitions: Array, *, outputs: Array = None) -> "Task":
        """The task of tracking a finite automaton, which starts in state 0, on random strings.

        An input is a string of symbols, which are integers from 0. The target at position i is the
        state after symbols 0 to i. With the setting `per_example`, only the final state is a
        target.

        Args:
            transitions: `transitions[state, symbol]` is the next state, or -1 if that symbol may
                not come next. There may be up to 4,096 states and 256 symbols.
            outputs: a class for each state, to be the target in place of the state itself.

        Example:
            >>> parity = Task.from_automaton([[0, 1], [1, 0]])
            >>> has_two_ones = Task.from_automaton([[0, 1], [1, 2], [2, 2]], outputs=[0, 0, 1])
        """
        return CustomAutomaton.of(transitions, outputs)

    @staticmethod
    def from_pair_function(
        f: Callable[[np.ndarray, np.ndarray], float],
        num_symbols: int | None = None,
        sampler: Sampler | None = None,
    ) -> "Task":
        """The task of imitating a function of two sequences. It trains with `model="looped"`.

        Args:
            f: maps two NumPy arrays of any lengths to one number. It may raise an error if either
                array is empty.
            num_symbols: if given, the items are symbols from 0 to `num_symbols - 1`. Otherwise they
                are real numbers.
            sampler: `sampler(rng, count, n)` returns sequences [count, n], for any n. Rows 0 and 1
                make the first pair, rows 2 and 3 the second, and so on. By default numbers lie in
                [-2, 2], and in half of the pairs one sequence is a mutated copy of the other.

        Example:
            >>> from rapidfuzz.distance import Indel
            >>> task = Task.from_pair_function(Indel.distance, num_symbols=4)
        """
        return CustomPairs.of(f, num_symbols, sampler)

    @staticmethod
    def from_graph_function(
        f: Callable[[np.ndarray], Array], sampler: Sampler | None = None
    ) -> "Task":
        """The task of imitating a function of a weighted directed graph, on random graphs.

        Args:
            f: maps a NumPy matrix of weights [n, n] to a matrix [n, n], which may hold infinities.
            sampler: `sampler(rng, count, n)` returns weight matrices [count, n, n], and must accept
                any n. `f` receives these matrices unchanged. A model treats 0, inf and NaN in them
                as missing edges, and ignores the diagonal. By default, weights are up to 2, a
                missing edge is inf, and the diagonal is 0.

        Example:
            >>> from scipy.sparse.csgraph import shortest_path
            >>> task = Task.from_graph_function(lambda w: shortest_path(w, unweighted=True))
        """
        if not callable(f):
            raise InputError(f"f={f!r}: must be a function of one matrix")
        return CustomGraphs(name=name_of(f), function=f, sampler=sampler)

    @staticmethod
    def from_paths(
        along: str,
        best: str,
        *,
        weighted: bool = True,
        no_path: float | None = None,
        empty_path: float | None = None,
        sampler: Sampler | None = None,
    ) -> "Task":
        """The task of finding the value of the best path between each pair of vertices.

        For example, `along="sum", best="min"` gives shortest paths. A model that is trained on such
        a task can be checked with `posjax.theory.prove`.

        Args:
            along: how the edge weights along a path are combined into its value: "sum", "min" or
                "max".
            best: whether the best path has the smallest value ("min") or the largest ("max").
            weighted: if False, every edge counts as 1.
            no_path: the answer where there is no path. By default it is inf if `best` is "min", and
                -inf if it is "max".
            empty_path: the answer from a vertex to itself. By default it is 0 if `along` is "sum",
                inf if `along` is "min", and -inf if `along` is "max". Unless `along` is "sum",
                every weight must lie between `empty_path` and `no_path`.
            sampler: as in `from_graph_function`.

        Example:
            >>> widest_paths = Task.from_paths(along="min", best="max", no_path=0)
        """
        paths = Paths.of(along, best, weighted, no_path, empty_path)
        name = f"{best}_{along}_{'paths' if weighted else 'hops'}"
        return CustomGraphs(name=name, function=paths, sampler=sampler)


class CustomFunction(FunctionTask, Task):
    """What `Task.from_function` returns."""


class CustomArrays(ArrayTask, Task):
    """What `Task.from_arrays` returns."""


class CustomPairs(SequencePairTask, Task):
    """What `Task.from_pair_function` returns."""


class CustomGraphs(GraphTask, Task):
    """What `Task.from_graph_function` and `Task.from_paths` return."""


class CustomAutomaton(AutomatonTask, Task):
    """What `Task.from_automaton` returns."""
