"""Flash attention through tokamax on NVIDIA GPUs. Each query sees a span of keys."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from elm.ops.attention.spec import Attended, CallSpec, Mask, Spans, pad_tokens
from elm.ops.scopes import flops_scope, keep_residual
from elm.ops.tokamax import has_tokamax, on_target_card
from elm.parallel.hardware import compute_capability

# One kernel gives dq and another dk and dv, with seven products to the forward pass's two.
_BACKWARD_FLOPS_RATIO = 3.5
_TOKENS = 128


def supports(spec: CallSpec) -> bool:
    if not (spec.platform == "gpu" and spec.flash and has_tokamax()) or spec.paged or spec.biased:
        return False
    # Its backward pass for wider heads needs more shared memory than desktop cards have.
    return spec.dtype.itemsize == 2 and spec.head_size <= (128 if _is_desktop_card() else 256)


def attend(spec: CallSpec, q: Array, k: Array, v: Array, mask: Mask) -> Attended:
    q, k, v = (x.astype(spec.dtype) for x in (q, k, v))
    spans: Any = tuple(x.astype(jnp.int32) for x in mask.spans)
    size = spec.scoring.window + -spec.scoring.window % _TOKENS
    if spec.same_tokens and spec.scoring.causal and 4 * size < spec.keys:
        return _attend_in_windows(spec, size, q, k, v, spans)
    return _attend(spec, q, k, v, spans)


def _attend_in_windows(spec: CallSpec, size: int, q: Array, k: Array, v: Array, spans: Spans) -> Attended:
    """Its backward pass skips no block before a span, so each block of queries gets only two blocks of keys."""

    def blocks(x: Array, mode: str = "constant") -> Array:
        return pad_tokens(x, size, mode).reshape(-1, size, *x.shape[2:])

    def with_previous(x: Array) -> Array:
        return jnp.concatenate([blocks(jnp.roll(pad_tokens(x, size), size, axis=1)), blocks(x)], axis=1)

    first_keys = (jnp.arange(q.shape[1]) // size - 1) * size
    within: Any = tuple(blocks(x - first_keys, "edge") for x in spans)
    results = _attend(replace(spec, same_tokens=False), blocks(q), with_previous(k), with_previous(v), within)
    output, lse = (x.reshape(len(q), -1, *x.shape[2:])[:, : q.shape[1]] for x in results)
    return output, lse


def _bind(spec: CallSpec, q: Array, k: Array, v: Array, spans: Spans) -> tuple[Any, dict[str, Any]]:
    """Return the operation and its keyword arguments. Its public function takes no spans."""
    from tokamax._src.ops.attention import base, pallas_mosaic_gpu

    first, end = (x[:, None] for x in spans)
    is_causal = spec.scoring.causal and spec.same_tokens
    mask = base.Mask(k_start=first, k_end=None if is_causal else end, is_causal=is_causal)
    options = {"mask": mask, "logits_scale": spec.scoring.scale, "logits_soft_cap": spec.scoring.soft_cap}
    operation = pallas_mosaic_gpu.PallasMosaicGpuFlashAttention()
    return operation, dict(operation.bind(q, k, v, **options).kwargs)


def _call(operation: Any, *arguments: Any, **options: Any) -> Any:
    """Its table of tuned tiles has only a few shapes, and it warns of every other one."""
    config = operation.bind(*arguments, **options).heuristics_config
    if _is_desktop_card():
        # Its defaults are for an A100's shared memory.
        small = {"block_kv": 64, "num_stages": 2, "stages_k": None, "stages_v": None, "compute_wgs": 1}
        config = replace(config, **{name: value for name, value in small.items() if hasattr(config, name)})
    return operation.replace(config=config)(*arguments, **options)


def _is_desktop_card() -> bool:
    return 8 < compute_capability() < 9


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(spec: CallSpec, q: Array, k: Array, v: Array, spans: Spans) -> tuple[Array, Array]:
    return _forward(spec, q, k, v, spans)[0]


def _forward(spec: CallSpec, q: Array, k: Array, v: Array, spans: Spans) -> tuple[tuple[Array, Array], tuple]:
    with on_target_card(), flops_scope(spec.forward_flops()):
        operation, options = _bind(spec, q, k, v, spans)
        results = _call(operation, q, k, v, **options | {"return_residuals": True})
    output, (peak, total) = jax.tree.map(lambda x: keep_residual(x, x.dtype), results)
    return (output, (peak + jnp.log(total)).swapaxes(1, 2)), (q, k, v, spans, output, (peak, total))


def _backward(spec: CallSpec, saved: tuple, cotangents: tuple[Array, Array]) -> tuple[Array, Array, Array, None]:
    (q, k, v, spans, output, sums), (d_output, d_lse) = saved, cotangents
    if spec.needs_lse:
        # tokamax gives the log-sum-exp no gradient. That gradient only lowers `d_output @ output`, which is all that
        # the kernels need the output for. A sink's is zero wherever `d_output` is.
        direction = d_output.astype(jnp.float32)
        norm = jnp.square(direction).sum(-1)
        output = (output - direction * jnp.where(norm > 0, d_lse / norm, 0)[..., None]).astype(output.dtype)
    with on_target_card(), flops_scope(_BACKWARD_FLOPS_RATIO / 2 * spec.forward_flops()):
        operation, options = _bind(spec, q, k, v, spans)
        gradients = _call(operation.vjp, sums, output, d_output, q, k, v, **options)
    return gradients["q"], gradients["k"], gradients["v"], None


_attend.defvjp(_forward, _backward)
