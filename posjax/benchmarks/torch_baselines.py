"""The PyTorch side of the benchmark: eager and compiled, on all cores or on the GPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import joblib
import numpy as np
import torch

from posjax.baselines.torch_model import TorchTransformer
from posjax.tasks.examples import Examples
from posjax.types import Array, Params, Values

_Calls = dict[str, Callable[[], object]]
# The `shared` version in `layer_gradients` computes attention weights for this many queries at a
# time. Each such strip of weights fits in a CPU's cache. Working in strips also lets it skip most
# of the weights that a causal mask hides.
_STRIP_HEIGHTS = {"cpu": 256, "cuda": 2048}

# XLA uses every core, whatever OMP_NUM_THREADS says. For a fair comparison, let PyTorch do so too.
torch.set_num_threads(max(torch.get_num_threads(), joblib.cpu_count(only_physical_cores=True)))


def training_steps(config: Values, batch: Examples, steps: int) -> _Calls:
    """Returns a training function for the eager model and for the compiled one.

    Each function takes `steps` Adam steps on one batch that is already on the device.
    """
    x, p = _inputs(config, batch.inputs)
    targets = torch.as_tensor(batch.targets, device=x.device)

    def train(model: Any, optimizer: torch.optim.Optimizer) -> float:
        for _ in range(steps):
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(x, p)[:, :-1, 0], targets)
            loss.backward()
            optimizer.step()
        return loss.item()

    return {
        name: functools.partial(
            train, model, torch.optim.Adam(model.parameters(), config["learning_rate"], fused=True)
        )
        for name, model in _models(config).items()
    }


def inferences(config: Values, lists: np.ndarray) -> _Calls:
    x, p = _inputs(config, lists)

    @torch.inference_mode()
    def predict(model: Any) -> np.ndarray:
        return model(x, p).cpu().numpy()

    return {name: functools.partial(predict, model) for name, model in _models(config).items()}


def layer_gradients(params: Params, num_heads: int, x: Array, p: Array, is_causal: bool) -> _Calls:
    """Returns two PyTorch implementations of the layer's gradient.

    "fused" calls `scaled_dot_product_attention`, which recomputes the attention weights for each
    example. "shared" computes the weights once, and applies them to the whole batch.
    """
    weights, x, p = jax.tree.map(
        lambda array: torch.tensor(np.asarray(array), device=_device()), (params, x, p)
    )
    leaves = [leaf.requires_grad_() for leaf in jax.tree.leaves((weights, x))]
    height = min(_STRIP_HEIGHTS[_device()], len(p))
    future = p.new_full((height, len(p) + height), -torch.inf).triu(len(p) + 1)

    def dense(name: str, nodes: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(nodes, weights[name]["kernel"].T, weights[name]["bias"])

    def fused(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        query, key, value = (side.expand_as(value).transpose(1, 2) for side in (query, key, value))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(query, key, value, is_causal=is_causal).transpose(1, 2)

    def shared(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        batch, _, _, features = value.shape
        query, key = query.transpose(0, 1) * features**-0.5, key.transpose(0, 1)
        # Reshape to [heads, nodes, batch * features], so that each head takes one matrix product.
        value = value.permute(2, 1, 0, 3).flatten(2)
        strips = []
        for index, rows in enumerate(query.split(height, dim=1)):
            if is_causal:
                start = index * height
                end = start + rows.shape[1]
                hidden = future[: rows.shape[1], len(p) - start :][:, :end]
                logits = torch.baddbmm(hidden, rows, key[:, :end].mT)
                strips.append(logits.softmax(-1) @ value[:, :end])
            else:
                strips.append((rows @ key.mT).softmax(-1) @ value)
        mixed = torch.cat(strips, dim=1) if len(strips) > 1 else strips[0]
        return mixed.unflatten(-1, (batch, features)).permute(2, 1, 0, 3)

    def gradient(attend: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, ...]:
        sources = ("query", p), ("key", p), ("value", x)
        mixed = attend(*(dense(*source).unflatten(-1, (num_heads, -1)) for source in sources))
        gradients = torch.autograd.grad(dense("out", mixed.flatten(-2)).square().mean(), leaves)
        gradients[0].sum().item()  # Reading a value waits until the GPU has finished.
        return gradients

    return {form.__name__: functools.partial(gradient, form) for form in (fused, shared)}


def _device() -> str:
    return "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"


def _models(config: Values) -> dict[str, Any]:
    # Clear the compiler's cache. Otherwise, on seeing a second input size, `torch.compile` would
    # switch to dynamic shapes, which is slower.
    torch.compiler.reset()

    def build() -> TorchTransformer:
        torch.manual_seed(0)
        return TorchTransformer(config["model"], config["n"] + 1, config["num_layers"]).to(
            _device()
        )

    return {
        f"PyTorch eager ({_device()})": build(),
        f"PyTorch compiled ({_device()})": torch.compile(build()),
    }


def _inputs(config: Values, lists: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    p = torch.eye(config["n"] + 1)
    x = torch.nn.functional.pad(torch.as_tensor(lists), (0, 1))[..., None]
    if config["positions_in_input"]:
        x = torch.cat([x, p.expand(len(x), -1, -1)], dim=-1)
    return x.to(_device()), p.to(_device())
