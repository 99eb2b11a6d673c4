"""Recurrent layers in float64, one sequence and one step at a time."""

from typing import Any

import numpy as np

from devmem_conformance.cases._common import Array

_FUNCTIONS: dict[str, Any] = {
    "affine": lambda x, alpha=1, beta=0: alpha * x + beta,
    "elu": lambda x, alpha=1: np.where(x < 0, alpha * np.expm1(x), x),
    "hard_sigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clip(0, 1),
    "leaky_relu": lambda x, alpha=0.01: np.where(x < 0, alpha * x, x),
    "relu": lambda x: x.clip(0),
    "scaled_tanh": lambda x, alpha=1, beta=1: alpha * np.tanh(beta * x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "softsign": lambda x: x / (1 + abs(x)),
    "tanh": np.tanh,
    "thresholded_relu": lambda x, alpha=1: np.where(x > alpha, x, 0),
}


def layer(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    hidden: Array | None = None,
    memory: Array | None = None,
    peepholes: Array | None = None,
    *,
    direction: str = "forward",
    activations: Any = None,
    clip: float = np.inf,
    input_forget: bool = False,
    linear_before_reset: bool = False,
) -> list[Array]:
    """All hidden states, the last ones and the last memories. The shape of r tells the kind."""
    (steps, batch, _), (directions, width, units) = x.shape, r.shape
    gates = width // units
    usual = {1: ["tanh"], 3: ["sigmoid", "tanh"], 4: ["sigmoid", "tanh", "tanh"]}[gates]
    names = [[a] if isinstance(a, str) else a for a in activations or usual] * 2
    y = np.zeros((steps, directions, batch, units))
    last = np.zeros((2, directions, batch, units))

    def apply(number: int, value: Array, limit: float = clip) -> Any:
        name, *parameters = names[d * len(usual) + number]
        return _FUNCTIONS[name](value.clip(-limit, limit), *parameters)

    for d, n in np.ndindex(directions, batch):
        h, c = (np.zeros(units) if s is None else s[d, n].astype(float) for s in (hidden, memory))
        own, recurrent = (
            np.zeros((2, gates, units)) if bias is None else bias[d].reshape(2, gates, -1)
        )
        p = np.zeros((3, units)) if peepholes is None else peepholes[d].reshape(3, units)
        weights = r[d].reshape(gates, units, units).astype(float)
        times = range(steps if lengths is None else lengths[n])
        for t in times[:: -1 if d or direction == "reverse" else 1]:
            a, b = (
                (w[d].astype(float) @ x[t, n]).reshape(gates, units) + own,
                weights @ h + recurrent,
            )
            if gates == 1:
                h = apply(0, a[0] + b[0])
            elif gates == 3:
                update, reset = apply(0, a[:2] + b[:2])
                past = (
                    reset * b[2] if linear_before_reset else weights[2] @ (reset * h) + recurrent[2]
                )
                h = (1 - update) * apply(1, a[2] + past) + update * h
            else:
                admitted = apply(0, a[0] + b[0] + p[0] * c)
                kept = 1 - admitted if input_forget else apply(0, a[2] + b[2] + p[2] * c)
                c = kept * c + admitted * apply(1, a[3] + b[3])
                h = apply(0, a[1] + b[1] + p[1] * c) * apply(2, c, np.inf)
            y[t, d, n], last[:, d, n] = h, (h, c)
    return [y, *last][: 2 + (gates == 4)]
