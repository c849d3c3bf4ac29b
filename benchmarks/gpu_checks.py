"""Each accelerator path against its plain reference, at sizes that take seconds."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from elm.config import ShardingConfig
from elm.ops.attention import paged_reference
from elm.ops.attention.backends import choose_backend
from elm.ops.attention.self_checks import sample_step
from elm.ops.attention.sequences import attend
from elm.ops.attention.spec import CallSpec, Scoring
from elm.ops.matmul import fp8
from elm.ops.matmul.products import matmul, reference
from elm.ops.matmul.stored import dense
from elm.ops.moe.experts import mix_experts
from elm.ops.moe.weights import ExpertWeights
from elm.ops.runtime import Runtime
from elm.ops.self_check import failed
from elm.parallel.hardware import compute_capability
from elm.parallel.mesh import Layout, build_mesh
from elm.quant.packed import pack, scheme_named

BF16, TOLERANCE = jnp.dtype(jnp.bfloat16), 3e-2
FORMATS = "int8", "fp8", "nf4", "int4", "mxfp4", "ternary", "binary"


def normal(*shape: int, seed: int = 0) -> jax.Array:
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape) / 2, BF16)


def runtime(attention: Any = "flash") -> Runtime:
    return Runtime(Layout(build_mesh(ShardingConfig())), BF16, BF16, attention=attention)


def flash(
    segments: list[int],
    size: int = 64,
    value_size: int = 64,
    sinks: bool = False,
    most: int | None = None,
    **scoring: Any,
) -> tuple[Any, Any]:
    ids = np.repeat(np.arange(1, len(segments) + 1, dtype=np.int32), segments)[None]
    options: dict[str, Any] = {"most_segments": most, "sinks": normal(8) if sinks else None}

    def run(form: str, q: jax.Array, k: jax.Array, v: jax.Array) -> Any:
        rest = ids, Scoring(size**-0.5, **scoring), runtime(form)
        mixed, back = jax.vjp(lambda *qkv: attend(*qkv, *rest, **options), q, k, v)
        return mixed, back(q[..., :value_size].astype(mixed.dtype))

    inputs = normal(*ids.shape, 8, size), normal(*ids.shape, 2, size), normal(*ids.shape, 2, value_size, seed=1)
    return jax.jit(partial(run, "flash"))(*inputs), jax.jit(partial(run, "vanilla"))(*inputs)


def paged(**features: Any) -> tuple[Any, Any]:
    sizes = {"heads": 8, "kv_heads": 2, "head_size": 64, "page_size": 16}
    spec = CallSpec(platform=jax.default_backend(), dtype=BF16, precision="default", **sizes | features)
    q, *rest = sample_step(spec, longest=2000)
    ours, expected = (
        jax.jit(lambda q, *rest, form=form: form(spec, q, (), *rest)[0][0])(q, *rest)
        for form in (choose_backend(spec).attend, paged_reference.attend)
    )
    return ours, expected


def quantized(name: str, tokens: int = 4, block_size: int = 64, in_fp8: bool = False) -> tuple[Any, Any]:
    x, weight = normal(tokens, 1152), pack(normal(256, 1152), scheme_named(name, block_size))
    chosen = replace(runtime(), fp8_activations=in_fp8 and compute_capability() >= 9)
    ours = jax.jit(lambda x, weight: matmul(x, [weight], (None, None), chosen))(x, weight)
    return ours, jax.jit(fp8.product if chosen.fp8_activations else lambda x, w: reference(x, [w], chosen))(x, weight)


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up


def experts(packing: str | None = None, axis: str = "fsdp", skewed: bool = False) -> tuple[Any, Any]:
    """Values and gradients, with `axis` over all devices, against every token through every expert."""
    rows = jax.device_count()
    count, layout = 4 * rows, Layout(build_mesh(ShardingConfig(axis_names=(axis,), axis_dims=(-1,))))
    x, weights = normal(rows, 512, 256), [normal(count, 256, 256, seed=seed) / 4 for seed in range(3)]
    packed: Any = packing and [pack(weight, scheme_named(packing, 32)) for weight in weights]
    ranks = np.random.default_rng(0).random((rows, 512, 2 if skewed else count)).argsort()
    choices, shares = ranks[..., :2].astype(np.int32), normal(rows, 512, 2).astype(jnp.float32)

    def grouped(x: jax.Array, shares: jax.Array, weights: Any) -> jax.Array:
        return mix_experts(
            x, choices, shares, ExpertWeights(packed or weights, [], swiglu), Runtime(layout, BF16, BF16)
        )

    def plain(x: jax.Array, shares: jax.Array, weights: Any) -> jax.Array:
        gate, up, down = (dense(weight).astype(jnp.float32) for weight in packed or weights)
        inner = swiglu(*(jnp.einsum("bsi,eoi->bseo", x, weight) for weight in (gate, up)))
        share_of_each = (jax.nn.one_hot(choices, count) * shares[..., None]).sum(2)
        return jnp.einsum("bsei,eoi->bso", inner * share_of_each[..., None], down)

    def run(function: Any, x: jax.Array, *rest: Any) -> Any:
        mixed, back = jax.vjp(function, x, *rest)
        return mixed, back(x.astype(mixed.dtype))

    inputs = x, shares, None if packed else weights
    return jax.jit(partial(run, grouped))(*inputs), jax.jit(partial(run, plain))(*inputs)


CHECKS = {
    "flash attention": partial(flash, [256], most=1),
    "flash attention, packed with a window": partial(flash, [100, 30, 126], most=16, window=48),
    "flash attention, soft cap and sinks": partial(flash, [100, 156], sinks=True, soft_cap=1.0),
    "flash attention, a short window": partial(flash, [500, 156], sinks=True, window=100),
    "flash attention, latent sizes": partial(flash, [100, 156], 192, 128),
    "paged attention": partial(paged, scoring=Scoring(0.125)),
    "paged attention, window and bias": partial(paged, scoring=Scoring(0.125, window=19), biased=True),
    "paged attention, int8": partial(paged, scoring=Scoring(0.125), kv_format="int8"),
    "paged attention, FP8": partial(paged, scoring=Scoring(0.125), kv_format="fp8"),
    "paged attention, latent": partial(paged, scoring=Scoring(0.125), kv_heads=1, head_size=576, latent=True),
    **{f"{name} product": partial(quantized, name, block_size=32 if name == "mxfp4" else 64) for name in FORMATS},
    "int4 product, many tokens": partial(quantized, "int4", 300),
    "product in FP8": partial(quantized, "fp8", 20, 128, in_fp8=True),
    "experts": experts,
    "mxfp4 experts": partial(experts, "mxfp4"),
    "experts under ep": partial(experts, axis="ep"),
    "experts under ep, all tokens to two": partial(experts, axis="ep", skewed=True),
}


def main() -> None:
    worst = 0.0
    for name, check in CHECKS.items():
        pairs = zip(*(map(np.float32, jax.tree.leaves(side)) for side in check()), strict=True)
        error = float(np.max([abs(ours - expected).max() / abs(expected).max() for ours, expected in pairs]))
        print(f"{name:40} on {jax.default_backend()}: off by {error:.1e}", flush=True)
        worst = float(np.maximum(worst, error))
    if not worst <= TOLERANCE:
        raise SystemExit(f"A path is off by more than {TOLERANCE}.")
    if failed:
        raise SystemExit(f"These kernels fell back: {', '.join(sorted(failed))}.")


if __name__ == "__main__":
    main()
