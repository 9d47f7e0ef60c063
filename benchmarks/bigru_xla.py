"""Time the BiGRU training step on lodflow's XLA backend and as a plain padded JAX model.

python benchmarks/bigru_xla.py
"""

from __future__ import annotations

import argparse
import dataclasses
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
import lodflow_models
import numpy as np
import workloads
from workloads import BIGRU_TRAIN, WARMUP_STEPS, Batch, Step

import lodflow as lf

PADDING_STEP = 32  # the padded model's length is a multiple of this, so that it rarely compiles


def _initial_weights() -> dict[str, Any]:
    rng, sizes = np.random.default_rng(1), BIGRU_TRAIN

    def draw(*shape: int) -> jax.Array:
        return jnp.asarray(rng.uniform(-0.09, 0.09, shape), "float32")

    gates = 3 * sizes.hidden
    return {
        "embed": draw(sizes.vocab, sizes.embed),
        "grus": [
            (draw(sizes.embed, gates), draw(gates), draw(sizes.hidden, gates), draw(gates))
            for _ in range(2)
        ],
        "out": (draw(2 * sizes.hidden, sizes.classes), draw(sizes.classes)),
    }


def _padded_gru(weights: Any, x: jax.Array, mask: jax.Array, reverse: bool) -> jax.Array:
    input_weight, input_bias, state_weight, state_bias = weights

    def step(hidden: jax.Array, given: Any) -> Any:
        gates, is_real = given
        reset, update, candidate = jnp.split(gates, 3, 1)
        own = jnp.split(hidden @ state_weight + state_bias, 3, 1)
        candidate = jnp.tanh(candidate + jax.nn.sigmoid(reset + own[0]) * own[2])
        following = candidate + jax.nn.sigmoid(update + own[1]) * (hidden - candidate)
        hidden = jnp.where(is_real, following, hidden)
        return hidden, hidden

    start = jnp.zeros((x.shape[1], len(state_weight)))
    return jax.lax.scan(step, start, (x @ input_weight + input_bias, mask), reverse=reverse)[1]


def _padded_loss(weights: Any, ids: jax.Array, mask: jax.Array, labels: jax.Array) -> jax.Array:
    x, mask = weights["embed"][ids.T], mask.T[..., None]
    states = [_padded_gru(each, x, mask, at == 1) for at, each in enumerate(weights["grus"])]
    pooled = jnp.where(mask, jnp.concatenate(states, -1), -jnp.inf).max(0)
    chances = jax.nn.log_softmax(pooled @ weights["out"][0] + weights["out"][1])
    return -jnp.take_along_axis(chances, labels[:, None], 1).mean()


def _padded_update(state: Any, *batch: jax.Array) -> Any:
    weights, mean, square, count = state
    loss, gradients = jax.value_and_grad(_padded_loss)(weights, *batch)
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradients)
    square = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, square, gradients)
    count += 1
    rate = workloads.ADAM_RATE * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
    weights = jax.tree.map(
        lambda w, m, v: w - rate * m / (jnp.sqrt(v) + 1e-8), weights, mean, square
    )
    return (weights, mean, square, count), loss


def padded_step() -> Step:
    """The model as JAX users write it: one jitted step, a masked scan, and donated state."""
    weights, update = _initial_weights(), jax.jit(_padded_update, donate_argnums=0)
    state = (weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)), jnp.zeros(()))

    def step(batch: Batch) -> float:
        nonlocal state
        ids, mask = workloads.pad(batch)
        more = ((0, 0), (0, -ids.shape[1] % PADDING_STEP))
        state, loss = update(state, np.pad(ids, more), np.pad(mask, more), batch.labels)
        return float(loss)

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, default=1000, help="to train on (default 1000)")
    parser.add_argument("--timed", type=int, default=40, help="batches then timed (default 40)")
    options = parser.parse_args()
    if not 1 <= options.timed <= options.batches:
        parser.error("--timed is from 1 to --batches")
    lf.set_backend("jax")
    batches = workloads.make_batches(dataclasses.replace(BIGRU_TRAIN, steps=options.batches))
    steps = {"lodflow": lodflow_models.make_step(BIGRU_TRAIN, "jax"), "padded JAX": padded_step()}
    for batch in batches[WARMUP_STEPS:]:
        steps["lodflow"](batch)
    print(f"{options.batches} batches on {lf.get_backend().device.description}")
    print(f"{len(lf.compilations())} compilations:", *lf.compilations(), sep="\n  ")

    timed = batches[-options.timed :]
    for batch in timed:  # so that it has compiled every length too
        steps["padded JAX"](batch)
    times: dict[str, list[float]] = {name: [] for name in steps}
    for batch in timed:
        for name, step in steps.items():
            started = time.perf_counter()
            step(batch)
            times[name].append(1e3 * (time.perf_counter() - started))
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, median in medians.items():
        print(f"{name:12}{median:7.1f} ms a step")
    print(f"lodflow is {medians['padded JAX'] / medians['lodflow']:.2f}x as fast")


if __name__ == "__main__":
    main()
