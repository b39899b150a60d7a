"""The layers' formulas in NumPy and float64, sharing no code with posjax."""

import numpy as np


def dense(params, x):
    return np.float64(x) @ params["kernel"] + params.get("bias", 0)


def weights(query, key, mask=None, bias=None, is_causal=False):
    query, key = np.float64(query).swapaxes(-2, -3), np.float64(key).swapaxes(-2, -3)
    logits = query @ key.swapaxes(-1, -2) / np.sqrt(key.shape[-1])
    if bias is not None:
        logits = logits + bias
    if mask is not None:
        logits = np.where(mask, logits, -np.inf)
    if is_causal:
        logits = np.where(np.tri(*logits.shape[-2:]), logits, -np.inf)
    scores = np.exp(logits - logits.max(axis=-1, keepdims=True, initial=-1e300))
    return scores / np.maximum(scores.sum(axis=-1, keepdims=True), 1)


def attention(query, key, value, **rules):
    return (weights(query, key, **rules) @ np.float64(value).swapaxes(-2, -3)).swapaxes(-2, -3)


def layer(params, num_heads, x, p, p_query=None, **rules):
    def heads(name, nodes):
        return np.stack(np.split(dense(params[name], nodes), num_heads, axis=-1), axis=-2)

    query = heads("query", p if p_query is None else p_query)
    mixed = attention(query, heads("key", p), heads("value", x), **rules)
    return dense(params["out"], np.concatenate(np.unstack(mixed, axis=-2), axis=-1))


def network(params, model, x, p, **arguments):
    x = dense(params["encoder"], x)
    for block in (params[f"layer_{index}"] for index in range(model.num_layers)):
        attended = layer(block["attention"], model.num_heads, x, p, **arguments)
        hidden = np.concatenate([x, attended], axis=-1)
        for name in sorted(name for name in block if name.startswith("hidden")):
            hidden = np.maximum(dense(block[name], hidden), 0)
        x = model.residual * x + dense(block["out"], hidden)
    return dense(params["decoder"], x)
