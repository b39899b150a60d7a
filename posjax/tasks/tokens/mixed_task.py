"""The mixed-type tasks, and the input spec that parses their prompts."""

import dataclasses

import jax
import numpy as np
import optax

from posjax.config.tasks import MixedSettings
from posjax.errors import named, warn
from posjax.tasks.base import BaseTask
from posjax.tasks.examples import Examples, SplitPlan, Splits
from posjax.tasks.specs import InputFlag, InputSpec, Query
from posjax.tasks.tokens import mixed
from posjax.tasks.tokens.prompt_text import EXAMPLE, parse_prompts, untrained_names
from posjax.types import Array, Json


@dataclasses.dataclass(frozen=True)
class PromptSpec(InputSpec):
    """An input is a text prompt that asks for one of `operations`. The output is one number."""

    n, per_example = mixed.ENTRIES, True
    flags = (InputFlag("prompt", str, f"for a mixed-type task, like '{EXAMPLE}'"),)
    operations: tuple[str, ...]
    random_codes: bool = False

    def example(self) -> mixed.Prompts:
        return mixed.sample_examples(np.random.default_rng(0), 1, self.operations).inputs

    def read(self, given: Array, lengths: Array = None) -> Query:
        texts = [given] if isinstance(given, str) else given
        prompts = parse_prompts(texts, self.operations)
        if not self.random_codes and (names := untrained_names(prompts)):
            warn(
                f"this model was not trained on {', '.join(names[: mixed.ENTRIES])}, so its answer "
                "may be far off; it knows CatA to CatT, and decoys like Cat+K and Cat-K. One "
                f"trained with {named('random_codes', True)} takes any"
            )
        return Query(prompts, () if isinstance(given, str) else (len(texts),))


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class MixedTask(BaseTask):
    Settings, SpecType = MixedSettings, PromptSpec
    criterion = "mse"

    operations: tuple[str, ...]
    settings: MixedSettings = dataclasses.field(default_factory=MixedSettings, repr=False)

    @property
    def spec(self) -> PromptSpec:
        return PromptSpec(self.operations, self.settings.random_codes)

    def sample(self, plan: SplitPlan) -> Splits:
        return mixed.sample_splits(self.operations, plan)

    def loss(self, outputs: jax.Array, batch: Examples) -> jax.Array:
        return optax.squared_error(outputs[:, None], batch.targets).mean()

    def metrics(self, outputs: np.ndarray, examples: Examples) -> Json:
        return mixed.mixed_metrics(outputs[:, None], examples)


MIXED_TASKS = {
    f"mixed_{''.join(operations)}": MixedTask(
        name=f"mixed_{''.join(operations)}", operations=operations
    )
    for operations in [("min",), ("sum",), ("min", "max")]
}
