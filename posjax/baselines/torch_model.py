"""The paper's model in idiomatic PyTorch, as a baseline for the benchmarks.

It needs the `benchmark` extra. Its parameters have the names that `from_torch` reads, so tests can
check that it computes the same function as the Flax model.
"""

import torch
from torch import nn


class _TorchAttention(nn.Module):
    def __init__(self, width: int, num_heads: int, source_features: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.qk_proj = nn.Linear(source_features, 2 * num_heads * source_features)
        self.v_proj = nn.Linear(width, width)
        self.o_proj = nn.Linear(width, width)
        for linear in (self.qk_proj, self.v_proj, self.o_proj):
            nn.init.xavier_uniform_(linear.weight)
            nn.init.zeros_(linear.bias)

    def forward(self, x: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        """Attends over `x`, with queries and keys that are computed from `source`.

        For positional attention, `source` is the positional encodings P, so the whole batch shares
        one attention matrix. For standard attention, `source` is `x`.
        """
        query, key = self._heads(self.qk_proj(source)).chunk(2, dim=-1)
        weights = torch.softmax(query @ key.mT * key.shape[-1] ** -0.5, dim=-1)
        mixed = torch.einsum("...hij,...hjd->...ihd", weights, self._heads(self.v_proj(x)))
        return self.o_proj(mixed.flatten(-2))

    def _heads(self, features: torch.Tensor) -> torch.Tensor:
        return features.unflatten(-1, (self.num_heads, -1)).transpose(-2, -3)


class _TorchLayer(nn.Module):
    def __init__(self, width: int, mlp_width: int, num_heads: int, source_features: int) -> None:
        super().__init__()
        self.attn = _TorchAttention(width, num_heads, source_features)
        mlp = nn.Sequential(nn.Linear(2 * width, mlp_width), nn.ReLU(), nn.Linear(mlp_width, width))
        self.mlp = nn.ModuleDict({"mlp": mlp})

    def forward(self, x: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        return self.mlp["mlp"](torch.cat([x, self.attn(x, source)], dim=-1))


class TorchTransformer(nn.Module):
    """Maps x [batch, N, features] to [batch, N, 1].

    With standard attention, x must already have the positional encodings P appended to it.
    """

    def __init__(
        self,
        attention: str,
        num_nodes: int,
        num_layers: int,
        width: int = 64,
        mlp_width: int = 64,
        num_heads: int = 2,
    ) -> None:
        super().__init__()
        self.positional = attention == "positional"
        source_features = num_nodes if self.positional else width
        self.encoding = nn.Linear(1 if self.positional else 1 + num_nodes, width)
        self.transformer_layers = nn.ModuleList(
            _TorchLayer(width, mlp_width, num_heads, source_features) for _ in range(num_layers)
        )
        self.decoding = nn.Linear(width, 1)

    def forward(self, x: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
        x = self.encoding(x)
        for layer in self.transformer_layers:
            x = layer(x, p if self.positional else x)
        return self.decoding(x)
