"""Grouped products on Hopper GPUs, in Mosaic GPU.

JAX's own `ragged_dot_mgpu` multiplies the unused rows of its buffer too, and cannot read one layer of a stack.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from elm.ops.common import Ref
from elm.ops.moe.groups import Groups, starts

NAME = "Mosaic GPU experts"
# In bf16, this fills the 128 bytes of a swizzled row of shared memory.
_DEPTH = 64
_STAGES = 4
# This many row tiles run side by side, and share their weights in the L2 cache.
_BAND = 8


def supports(outputs: int, inputs: int) -> bool:
    return outputs % _DEPTH == 0 and inputs % _DEPTH == 0


def tile_size(rows_per_expert: float) -> int:
    return 64 if rows_per_expert < 512 else 128


def product(x: Array, stack: Array, first: Array, groups: Groups, transposed: bool, interpret: Any = None) -> Array:
    """The groups' experts begin at `stack[first]`."""
    tile, (rows, depth), width = groups.tiling.tile, x.shape, stack.shape[2 if transposed else 1]
    block = _block(width, tile)
    bands, blocks = pl.cdiv(rows, tile * _BAND), width // block

    def kernel(used: Ref, owners: Ref, x: Ref, stack: Ref, products: Ref) -> None:
        program = jax.lax.axis_index("program")
        row = program // (blocks * _BAND) * _BAND + program % _BAND
        column = program // _BAND % blocks

        @pl.when(row < used[0])
        def _() -> None:
            weights = stack.at[owners[row]]

            def accumulate(total: Ref) -> None:
                def multiply(_: Ref, a: Ref, b: Ref) -> None:
                    plgpu.wgmma(total, a, b if transposed else b.transpose((1, 0)))

                of_rows = _spec((tile, _DEPTH), lambda step: (row, step))
                if transposed:
                    of_weights = _spec((_DEPTH, block), lambda step: (step, column))
                else:
                    of_weights = _spec((block, _DEPTH), lambda step: (column, step))
                _pipeline(multiply, depth // _DEPTH, of_rows, of_weights)(x, weights)

            _write(accumulate, products.at[pl.ds(row * tile, tile), pl.ds(column * block, block)])

    launch = _launcher(kernel, jax.ShapeDtypeStruct((rows, width), x.dtype), bands * blocks * _BAND, interpret)
    return launch(groups.used_tiles[None], first + groups.owners(rows), x, stack)


def weight_gradient(dy: Array, x: Array, groups: Groups, interpret: Any = None) -> Array:
    shape = groups.tiling.experts, dy.shape[1], x.shape[1]
    height = 128 if shape[1] % 128 == 0 else 64
    block = _block(shape[2], height)
    down, across = shape[1] // height, shape[2] // block

    def kernel(firsts: Ref, counts: Ref, dy: Ref, x: Ref, gradients: Ref) -> None:
        program = jax.lax.axis_index("program")
        expert, row, column = program // (down * across), program // across % down, program % across
        first, steps = firsts[expert], counts[expert]

        def accumulate(total: Ref) -> None:
            def multiply(_: Ref, a: Ref, b: Ref) -> None:
                plgpu.wgmma(total, a.transpose((1, 0)), b)

            @pl.when(steps > 0)
            def _() -> None:
                of_dy = _spec((_DEPTH, height), lambda step: (first + step, row))
                of_x = _spec((_DEPTH, block), lambda step: (first + step, column))
                _pipeline(multiply, steps, of_dy, of_x)(dy, x)

        _write(accumulate, gradients.at[expert, pl.ds(row * height, height), pl.ds(column * block, block)])

    counts = groups.sizes // _DEPTH
    launch = _launcher(kernel, jax.ShapeDtypeStruct(shape, x.dtype), shape[0] * down * across, interpret)
    return launch(starts(counts), counts, dy, x)


def _block(width: int, height: int) -> int:
    """Return the widest block whose sums take at most 128 registers of each thread."""
    return next(block for block in (256, 192, 128, 64) if width % block == 0 and block * height <= 128 * 128)


def _swizzled() -> tuple[Any, ...]:
    return plgpu.TilingTransform((8, _DEPTH)), plgpu.SwizzleTransform(128)


def _spec(shape: tuple[int, int], index: Callable[..., Any]) -> Any:
    # A product is still reading its operands during the next step.
    return plgpu.BlockSpec(shape, index, transforms=_swizzled(), delay_release=1)


def _pipeline(multiply: Callable[..., None], steps: Any, *specs: Any) -> Any:
    return plgpu.emit_pipeline(multiply, grid=(steps,), in_specs=specs, max_concurrent_steps=_STAGES)


def _write(accumulate: Callable[[Ref], None], target: Ref) -> None:
    """Fill `target` with what `accumulate` adds to zeros."""

    def summed(total: Ref) -> Array:
        accumulate(total)
        return total[...]

    sums = pl.run_scoped(summed, plgpu.ACC(target.shape, jnp.float32))

    def store(staged: Ref) -> None:
        staged[...] = sums.astype(target.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged, target)
        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(store, plgpu.SMEM(target.shape, target.dtype, transforms=_swizzled()))


def _launcher(kernel: Callable[..., None], result: jax.ShapeDtypeStruct, programs: int, interpret: Any) -> Any:
    parameters = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup)
    return plgpu.kernel(
        kernel,
        out_type=result,
        grid=(programs,),
        grid_names=("program",),
        compiler_params=parameters,
        interpret=interpret,
    )
