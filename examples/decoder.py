"""A small causal decoder that learns to repeat a prompt backwards.

It trains with dropout, and then generates one token at a time from the cache.

    python examples/decoder.py                     # positional attention
    python examples/decoder.py --attention=flax    # Flax's self-attention
"""

import argparse
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import posjax

OURS, FLAX = posjax.PositionalAttention, nn.MultiHeadDotProductAttention
VOCABULARY, PROMPT, WIDTH = 10, 6, 32
LENGTH = 2 * PROMPT - 1  # The model's input: the last token is predicted, but never fed in.


class Decoder(nn.Module):
    positional: bool
    decode: bool = False

    @nn.compact
    def __call__(self, tokens: jax.Array, index: jax.Array, train: bool = False) -> jax.Array:
        """Returns next-token logits for `tokens` [batch, T], whose positions are `index` [T]."""
        p = posjax.LearnedPositions(LENGTH, WIDTH)()
        # Flax's layer needs the positions added to x. Positional attention works with or without.
        x = nn.Embed(VOCABULARY, WIDTH)(tokens) + p[None, index]
        mask = None if self.decode else jnp.tri(LENGTH, dtype=bool)[None, None]

        # Only this line differs between the two models. posjax's layer also takes P as an input.
        layer, inputs = (OURS, [p]) if self.positional else (FLAX, [])

        for _ in range(2):
            attention = layer(num_heads=2, qkv_features=WIDTH, dropout_rate=0.1, decode=self.decode)
            x += attention(nn.LayerNorm()(x), *inputs, mask=mask, deterministic=not train)
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(2 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(VOCABULARY)(nn.LayerNorm()(x))


def sample(rng: jax.Array, count: int) -> jax.Array:
    """Returns `count` sequences, each a random prompt followed by its reverse."""
    prompts = jax.random.randint(rng, (count, PROMPT), 0, VOCABULARY)
    return jnp.hstack([prompts, prompts[:, ::-1]])


def train(model: Decoder, steps: int) -> optax.Params:
    optimizer, index = optax.adam(optax.cosine_decay_schedule(1e-2, steps)), jnp.arange(LENGTH)

    def loss(params: optax.Params, rng: jax.Array) -> jax.Array:
        data_rng, dropout_rng = jax.random.split(rng)
        rows = sample(data_rng, 32)
        logits = model.apply(
            {"params": params}, rows[:, :-1], index, train=True, rngs={"dropout": dropout_rng}
        )
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:])
        return losses[:, -PROMPT:].mean()

    def step(state: tuple, rng: jax.Array) -> tuple[tuple, None]:
        params, moments = state
        updates, moments = optimizer.update(jax.grad(loss)(params, rng), moments)
        return (optax.apply_updates(params, updates), moments), None

    params = jax.jit(model.init)(jax.random.key(0), jnp.zeros((1, LENGTH), int), index)["params"]
    rngs = jax.random.split(jax.random.key(1), steps)
    (params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), rngs)
    return params


def generate(model: Decoder, params: optax.Params, prompts: jax.Array) -> jax.Array:
    """Continues each of the `prompts` greedily, one token at a time, using the cache."""
    decoder = model.clone(decode=True)
    tokens = jnp.pad(prompts, ((0, 0), (0, PROMPT)))
    cache = decoder.init(jax.random.key(0), tokens[:, :LENGTH], jnp.arange(LENGTH))["cache"]

    def step(index: jax.Array, state: tuple) -> tuple:
        tokens, cache = state
        variables = {"params": params, "cache": cache}
        logits, updated = decoder.apply(
            variables, tokens[:, index, None], index[None], mutable="cache"
        )
        following = jnp.where(index + 1 < PROMPT, tokens[:, index + 1], logits[:, 0].argmax(-1))
        return tokens.at[:, index + 1].set(following), updated["cache"]

    tokens, _ = jax.lax.fori_loop(0, LENGTH, step, (tokens, cache))
    return tokens[:, PROMPT:]


def main(arguments: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--attention", choices=["positional", "flax"], default="positional")
    parser.add_argument("--steps", type=int, default=300)
    flags = parser.parse_args(arguments)

    model = Decoder(positional=flags.attention == "positional")
    params = train(model, flags.steps)
    prompts, answers = jnp.split(sample(jax.random.key(2), 200), 2, axis=1)
    generated = jax.jit(generate, static_argnums=0)(model, params, prompts)
    accuracy = float((generated == answers).mean())
    print(f"{prompts[0]} -> {generated[0]}\n{accuracy:.1%} of the generated tokens are right")
    return accuracy


if __name__ == "__main__":
    main()
