"""Each accelerator path against its plain reference, at sizes that take seconds."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from elm.config import ShardingConfig
from elm.ops.attention import paged_reference
from elm.ops.attention.backends import choose_backends
from elm.ops.attention.self_checks import sample_step
from elm.ops.attention.sequences import attend
from elm.ops.attention.spec import NO_WINDOW, CallSpec, Scoring
from elm.ops.matmul.products import matmul, reference
from elm.ops.moe.experts import mix_experts
from elm.ops.runtime import Runtime
from elm.parallel.layout import Layout
from elm.parallel.mesh import build_mesh
from elm.quant.format import format_named
from elm.quant.packed import Scheme, pack

BF16, TOLERANCE = jnp.dtype(jnp.bfloat16), 3e-2


def normal(*shape: int, seed: int = 0) -> jax.Array:
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape) / 2, BF16)


def runtime(attention: Any = "flash") -> Runtime:
    return Runtime(Layout(build_mesh(ShardingConfig())), BF16, BF16, attention=attention)


def flash(segments: list[int], window: int) -> tuple[Any, Any]:
    ids = np.repeat(np.arange(1, len(segments) + 1, dtype=np.int32), segments)[None]

    def run(form: str, q: jax.Array, k: jax.Array, v: jax.Array) -> Any:
        rest = ids, Scoring(0.125, window=window), runtime(form)
        mixed, back = jax.vjp(lambda *qkv: attend(*qkv, *rest), q, k, v)
        return mixed, back(q.astype(mixed.dtype))

    inputs = normal(1, 256, 8, 64), normal(1, 256, 2, 64), normal(1, 256, 2, 64, seed=1)
    return jax.jit(partial(run, "flash"))(*inputs), jax.jit(partial(run, "vanilla"))(*inputs)


def paged(**features: Any) -> tuple[Any, Any]:
    sizes = {"heads": 8, "kv_heads": 2, "head_size": 64, "page_size": 16}
    spec = CallSpec(platform=jax.default_backend(), dtype=BF16, precision="default", **sizes, **features)
    q, *rest = sample_step(spec)
    ours, expected = (
        jax.jit(lambda q, *rest, form=form: form(spec, q, (), *rest)[0][0])(q, *rest)
        for form in (choose_backends(spec)[0].attend, paged_reference.attend)
    )
    return ours, expected


def quantized(name: str) -> tuple[Any, Any]:
    x, weights = normal(4, 1024), [pack(normal(256, 1024), Scheme(format_named(name), 64))]
    ours = jax.jit(lambda x, weights: matmul(x, weights, (None, None), runtime()))(x, weights)
    return ours, jax.jit(partial(reference, runtime=runtime()))(x, weights)


def reglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.relu(gate) * up


def experts() -> tuple[Any, Any]:
    x, weights = normal(1, 64, 128), [normal(4, 128, 128, seed=seed) / 4 for seed in range(3)]
    choices = np.random.default_rng(0).random((1, 64, 4)).argsort()[..., :2].astype(np.int32)
    ours = jax.jit(lambda x, w: mix_experts(x, choices, jnp.ones(choices.shape), w, reglu, runtime()))(x, weights)
    tokens, (gate, up, down) = np.float32(x[0]), (np.float32(weight)[choices[0]] for weight in weights)
    inner = np.einsum("ti,tcoi->tco", tokens, gate).clip(0) * np.einsum("ti,tcoi->tco", tokens, up)
    return ours[0], np.einsum("tci,tcoi->to", inner, down)


CHECKS = {
    "flash attention": partial(flash, [256], NO_WINDOW),
    "flash attention, packed with a window": partial(flash, [100, 30, 126], 48),
    "paged attention": partial(paged, scoring=Scoring(0.125)),
    "paged attention, window and bias": partial(paged, scoring=Scoring(0.125, window=19), biased=True),
    **{f"{name} product": partial(quantized, name) for name in ("int8", "nf4", "ternary", "binary")},
    "experts": experts,
}


def main() -> None:
    """A kernel that gives way to XLA passes here, and says so on stderr."""
    worst = 0.0
    for name, check in CHECKS.items():
        pairs = zip(*(map(np.float32, jax.tree.leaves(side)) for side in check()), strict=True)
        error = float(np.max([abs(ours - expected).max() / abs(expected).max() for ours, expected in pairs]))
        print(f"{name:40} on {jax.default_backend()}: off by {error:.1e}", flush=True)
        worst = float(np.maximum(worst, error))
    if not worst <= TOLERANCE:
        raise SystemExit(f"A path is off by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
