"""Converting the weights of the paper's PyTorch models into Flax variables."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from posjax.layers.transformer import PositionalTransformer
from posjax.types import Array, Variables

_LAYER_PARTS = {
    "attn.v_proj": "attention/value",
    "attn.o_proj": "attention/out",
    "mlp.mlp.0": "hidden_0",
    "mlp.mlp.2": "out",
}


def from_torch(
    state_dict: Mapping[str, Array], attention: str = "positional"
) -> tuple[PositionalTransformer, Variables]:
    """Converts a state dict of the paper's PyTorch model to a Flax model and its variables.

    Run the result as `model.apply(variables, x, p)`.

    Args:
        state_dict: maps each parameter's name to a NumPy array or a CPU tensor. The model's sizes
            are read from their shapes.
        attention: which kind of attention the weights were trained with, "positional" or
            "standard". The state dict does not record it. The authors' standard model expects the
            positional encodings to be concatenated to x already.

    Returns:
        A `PositionalTransformer` that multiplies at full precision, and its variables.

    Example:
        >>> layer = {"attn.qk_proj": (12, 3), "attn.v_proj": (8, 8), "attn.o_proj": (8, 8)}
        >>> layer |= {"mlp.mlp.0": (8, 16), "mlp.mlp.2": (8, 8)}
        >>> shapes = {f"transformer_layers.0.{name}": shape for name, shape in layer.items()}
        >>> shapes |= {"encoding": (8, 1), "decoding": (1, 8)}
        >>> state_dict = {f"{name}.weight": jnp.ones(shape) for name, shape in shapes.items()}
        >>> state_dict |= {f"{name}.bias": jnp.ones(shape[0]) for name, shape in shapes.items()}
        >>> model, variables = from_torch(state_dict)
        >>> model.num_heads, model.apply(variables, jnp.ones((5, 3, 1)), jnp.eye(3)).shape
        (2, (5, 3, 1))
    """
    if attention not in ("positional", "standard"):
        raise ValueError(f"attention={attention!r} must be 'positional' or 'standard'")
    unread = dict(state_dict)

    def take(name: str) -> jax.Array:
        if name not in unread:
            raise ValueError(f"the state dict has no {name!r}")
        array = unread.pop(name)
        return jnp.asarray(array.detach().cpu().numpy() if hasattr(array, "detach") else array)

    params: dict[str, jax.Array] = {}

    def take_dense(theirs: str, ours: str) -> None:
        params[f"{ours}/kernel"] = take(f"{theirs}.weight").T
        params[f"{ours}/bias"] = take(f"{theirs}.bias")

    take_dense("encoding", "encoder")
    take_dense("decoding", "decoder")
    layers = {name.split(".")[1] for name in unread if name.startswith("transformer_layers.")}
    for index in range(max(len(layers), 1)):
        theirs, ours = f"transformer_layers.{index}", f"layer_{index}"
        for their_part, our_part in _LAYER_PARTS.items():
            take_dense(f"{theirs}.{their_part}", f"{ours}/{our_part}")
        kernel = take(f"{theirs}.attn.qk_proj.weight").T
        key_features, fused_features = kernel.shape
        num_heads, remainder = divmod(fused_features, 2 * key_features)
        if remainder:
            raise ValueError(f"{theirs}.attn.qk_proj.weight is not [2 heads d_k, d_k]")
        for kind, fused in ("kernel", kernel), ("bias", take(f"{theirs}.attn.qk_proj.bias")):
            by_head = fused.reshape(*fused.shape[:-1], num_heads, 2, key_features)
            params[f"{ours}/attention/query/{kind}"] = jax.lax.collapse(by_head[..., 0, :], -2)
            params[f"{ours}/attention/key/{kind}"] = jax.lax.collapse(by_head[..., 1, :], -2)
    if unread:
        raise ValueError(f"the state dict has entries that the model lacks: {', '.join(unread)}")

    in_features, features = params["encoder/kernel"].shape
    model = PositionalTransformer(
        num_layers=len(layers),
        features=features,
        out_features=params["decoder/kernel"].shape[1],
        num_heads=num_heads,
        mlp_features=params["layer_0/hidden_0/kernel"].shape[1],
        attention=attention,
        precision="highest",  # To match PyTorch's float32. A TPU would multiply in bfloat16.
    )
    _check_shapes(model, params, x=jnp.zeros((1, in_features)), p=jnp.zeros((1, key_features)))
    return model, {"params": unflatten_dict(params, sep="/")}


def _check_shapes(
    model: PositionalTransformer, params: Mapping[str, jax.Array], x: jax.Array, p: jax.Array
) -> None:
    expected = jax.eval_shape(model.init, jax.random.key(0), x, p)["params"]
    for name, wanted in flatten_dict(expected, sep="/").items():
        if params[name].shape != wanted.shape:
            raise ValueError(
                f"with attention={model.attention!r}, {name} must have shape {wanted.shape}, "
                f"but the state dict gives {params[name].shape}"
            )
