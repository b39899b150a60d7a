"""The PyTorch side of the benchmark: eager and compiled, on all cores or on the GPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from posjax.baselines.torch_model import TorchTransformer
from posjax.tasks.examples import Examples
from posjax.types import Array, Params, Values

_Calls = dict[str, Callable[[], object]]


def training_steps(config: Values, batch: Examples, steps: int) -> _Calls:
    """Each call takes `steps` Adam steps on one batch that is already on the device."""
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
    """Returns `PositionalAttention`'s gradient by fused attention, and by one shared matrix."""
    weights, x, p = jax.tree.map(
        lambda array: torch.tensor(np.asarray(array), device=_device()), (params, x, p)
    )
    leaves = [leaf.requires_grad_() for leaf in jax.tree.leaves((weights, x))]
    future = p.new_full((len(p), len(p)), -torch.inf).triu(1) if is_causal else p.new_zeros(())

    def dense(name: str, nodes: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(nodes, weights[name]["kernel"].T, weights[name]["bias"])

    def fused(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        query, key, value = (side.expand_as(value).transpose(1, 2) for side in (query, key, value))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(query, key, value, is_causal=is_causal).transpose(1, 2)

    def shared(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        logits = torch.einsum("ihd,jhd->hij", query * query.shape[-1] ** -0.5, key)
        logits = logits.add_(future) if is_causal else logits
        return torch.einsum("hij,bjhd->bihd", logits.softmax(-1), value)

    def gradient(attend: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, ...]:
        sources = ("query", p), ("key", p), ("value", x)
        mixed = attend(*(dense(*source).unflatten(-1, (num_heads, -1)) for source in sources))
        gradients = torch.autograd.grad(dense("out", mixed.flatten(-2)).square().mean(), leaves)
        gradients[0].sum().item()  # Waits for a GPU.
        return gradients

    return {form.__name__: functools.partial(gradient, form) for form in (fused, shared)}


def _device() -> str:
    return "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"


def _models(config: Values) -> dict[str, Any]:
    torch.compiler.reset()  # Or a second size would be compiled for dynamic shapes, and be slower.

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
