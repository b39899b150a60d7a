"""A saved model's norms, capacity term and Lipschitz bound, as text."""

import textwrap

from posjax.errors import InputError, named
from posjax.models.transformer import ListModel
from posjax.models.variant import is_custom
from posjax.predictor import Predictor, parts_of
from posjax.reporting.tables import format_table
from posjax.tasks.specs import ArraySpec
from posjax.theory.bounds.capacity import LayerNorms, capacity, layer_norms
from posjax.theory.bounds.lipschitz import lipschitz_bound, steepest_slope
from posjax.types import Json


def bound_report(predictor: Predictor) -> str:
    model, (wrapper, origin) = predictor.model, parts_of(predictor)
    spec, config = wrapper.spec, origin.settings
    maps_lists_to_lists = isinstance(spec, ArraySpec) and spec.maps_lists_to_lists
    if is_custom(config.get("attention")):
        raise InputError(
            f"{named('workdir', origin.workdir)}: holds a model with your own attention layer, "
            "and the bounds hold only for the built-in layers"
        )
    if not (isinstance(model, ListModel) and maps_lists_to_lists):
        held = " ".join(named(name, config.get(name)) for name in ("task", "model"))
        raise InputError(
            f"{named('workdir', origin.workdir)}: holds {held}; "
            "must hold one of the paper's Transformers on a task from lists to lists"
        )
    layers = layer_norms(model.network, predictor.variables["params"]["network"])
    if origin.seed is None:
        title = origin.title
        learning = "A compiled model has no training samples, so no capacity term and no gap."
    else:
        title, gap = f"{origin.title}, seed {origin.seed}", _gap(origin.results, origin.seed)
        learning = _capacity_section(model, layers, config["train_samples"], gap)
    return "\n\n".join([title, _norms_section(layers), learning, _lipschitz_section(predictor)])


def _norms_section(layers: list[LayerNorms]) -> str:
    rows = [
        [
            str(index),
            *(f"{norms.spectral:.3g} / {norms.two_one:.3g}" for norms in layer.matrices.values()),
            f"{layer.query_key:.3g}",
        ]
        for index, layer in enumerate(layers)
    ]
    table = format_table([["layer", *layers[0].matrices, "query-key"], *rows])
    return f"Norms: spectral / (2,1). For value and query-key, the largest over heads.\n{table}"


def _capacity_section(
    model: ListModel, layers: list[LayerNorms], samples: int, gap: dict[str, str]
) -> str:
    network = model.network
    terms = capacity(network, layers, model.n + 1, samples)
    kind = "positional" if network.attention == "positional" else "standard"
    lines = {
        "H, L, d, N, m": f"{network.num_heads}, {network.num_layers}, {network.features}, "
        f"{model.n + 1}, {samples}",
        "B2, B21, B_QK": f"{terms.spectral:.4g}, {terms.two_one:.4g}, {terms.query_key:.4g}",
        "positional term": f"{terms.positional:.3e} = (H B2)^L B21 sqrt(log(H d m N) / m)",
        "standard term": f"{terms.standard:.3e} = that times (1 + B_QK)^L",
        **gap,
    }
    note = f"The {kind} term is this model's. Not counted: {', '.join(_uncounted(model))}."
    heading = "Capacity: a measure and not a certificate, as the paper's constants are unknown."
    return "\n".join([heading, _aligned(lines), textwrap.fill(note, 90)])


def _uncounted(model: ListModel) -> list[str]:
    """Lists the parts of this model that the paper's capacity term does not account for."""
    network = model.network
    parts = {
        "the input and output Dense": True,
        "the biases": network.use_bias,
        "the residual connections": network.residual,
        "the input's normalisation": any(model.symmetries),
        "the size of P": network.attention == "hybrid" or model.positions_in_input,
    }
    return [part for part, present in parts.items() if present]


def _gap(results: Json | None, seed: int) -> dict[str, str]:
    if results is None:
        return {"measured gap": "unknown until the run has finished"}
    metrics = results["seeds"][str(seed)] if "seeds" in results else results["metrics"]
    train, held_out = metrics["train"]["mse"], metrics["validation"]["mse"]
    if train is None or held_out is None:
        return {"measured gap": "unknown, as the run's MSE is not finite"}
    return {
        "measured gap": f"{held_out - train:.3e} = validation MSE {held_out:.3e} "
        f"- training MSE {train:.3e}"
    }


def _lipschitz_section(predictor: Predictor) -> str:
    try:
        bound = f"{lipschitz_bound(predictor):.4g}"
    except InputError as cause:
        bound = f"none, as {cause}"
    lines = {"certified bound": bound, "steepest slope found": f"{steepest_slope(predictor):.4g}"}
    heading = "Lipschitz constant in the maximum norm, between lists of one length."
    return f"{heading}\n{_aligned(lines)}"


def _aligned(lines: dict[str, str]) -> str:
    return "\n".join(f"  {name:22}{value}" for name, value in lines.items())
