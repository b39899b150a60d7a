"""The PyTorch side of the benchmark: eager and compiled, on all cores or on the GPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from posjax.baselines.torch_model import TorchTransformer
from posjax.tasks.examples import Examples
from posjax.types import Values

_Contenders = dict[str, Callable[[], object]]


def training_contenders(config: Values, batch: Examples, steps: int) -> _Contenders:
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


def inference_contenders(config: Values, lists: np.ndarray) -> _Contenders:
    x, p = _inputs(config, lists)

    @torch.inference_mode()
    def predict(model: Any) -> np.ndarray:
        return model(x, p).cpu().numpy()

    return {name: functools.partial(predict, model) for name, model in _models(config).items()}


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
