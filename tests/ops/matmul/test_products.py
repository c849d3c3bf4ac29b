import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from elm.ops.matmul import cpu
from elm.ops.matmul.products import matmul
from elm.ops.matmul.stored import Indexed, dense
from elm.quant.packed import pack, scheme_named
from tests.conftest import ONE_DEVICE
from tests.packed_weights import SCHEMES, random_packed

KINDS = ["float32", "bfloat16", "int8", "nf4", "ternary", "binary"]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def stored(kind, *shape, block=64):
    weight = normal(*shape, seed=1)
    return jnp.asarray(weight, kind) if "float" in kind else pack(weight, scheme_named(kind, block))


def exact(weight):
    return np.asarray(jax.jit(dense)(weight), np.float64)


def assert_near(result, expected, tolerance):
    assert np.abs(np.asarray(result) - expected).max() <= tolerance * np.abs(expected).max()


@pytest.mark.parametrize("kind", KINDS)
def test_kernels_multiply_any_shape(kernel_form, kind):
    for rows, columns, block in [(100, 160, 64), (65, 3, 64), (12, 45, 7), (4, 1856, 64)]:
        weights = [Indexed(stored(kind, 2, count, columns, block=block), jnp.int32(1)) for count in (rows, 8)]
        inputs = [normal(tokens, columns) for tokens in (1, 7, 20, 131)]
        results = jax.jit(lambda xs, w: [[cpu.matmul(x, w, half) for half in (False, True)] for x in xs])(
            inputs, weights
        )
        for x, (full, half) in zip(inputs, results, strict=True):
            for weight, y_full, y_half in zip(weights, full, half, strict=True):
                assert_near(y_full, x @ exact(weight).T, 1e-5)
                assert_near(y_half, x @ exact(weight).T, 1e-2)


@pytest.mark.parametrize("kind", KINDS)
def test_kernels_give_both_gradients(kernel_form, kind):
    weights = [stored(kind, rows, 96, block=32) for rows in (832, 32)]
    x, cotangents = normal(801, 96), [normal(801, 832), normal(801, 32)]
    for half, tolerance in [(False, 1e-5), (True, 1e-2)]:
        dx = cpu.input_gradient(cotangents, weights, half)
        assert_near(dx, sum(dy @ exact(weight) for dy, weight in zip(cotangents, weights, strict=True)), tolerance)
        for dw, dy in zip(cpu.weight_gradients(x, cotangents, half), cotangents, strict=True):
            assert_near(dw, dy.T.astype(float) @ x, tolerance)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_kernels_read_every_code_scale_and_zero_point(kernel_form, scheme):
    for rows, columns, block in [(64, 352, 32), (64, 256, 128), (5, 45, 12)]:
        stack, values = random_packed(scheme, (2, rows, columns), block)
        weights = [Indexed(stack, np.int32(1))]
        inputs, dy = [normal(tokens, columns) for tokens in (1, 7, 20)], normal(9, rows)

        def products(inputs, dy, weights, half):
            gradient = cpu.input_gradient([dy], weights, half) if cpu.has_gradients(weights) else None
            return [cpu.matmul(x, weights, half)[0] for x in inputs], gradient

        both = jax.jit(lambda *arrays: [products(*arrays, half) for half in (False, True)])(inputs, dy, weights)
        for (outputs, dx), tolerance in zip(both, (1e-5, 1e-2), strict=True):
            for x, y in zip(inputs, outputs, strict=True):
                assert_near(y, x @ values[1].T, tolerance)
            if block % 32 == 0:
                assert_near(dx, dy @ values[1], tolerance)


def test_each_fp8_code_is_exact(kernel_form):
    weight, values = random_packed("fp8", (64, 64), 64)
    np.testing.assert_allclose(cpu.matmul(np.eye(64, dtype=np.float32), [weight], False)[0], values.T, rtol=1e-6)


def test_each_weight_of_a_call_has_its_own_layer():
    alone, stack, x = stored("float32", 8, 64), stored("float32", 3, 8, 64), normal(2, 64)
    for weights in ([alone, Indexed(stack, jnp.int32(2))], [Indexed(stack, jnp.int32(2)), alone]):
        for y, weight in zip(cpu.matmul(x, weights, False), weights, strict=True):
            assert_near(y, x @ exact(weight).T, 1e-5)


@pytest.mark.parametrize("axes", [("mlp", "embed"), ("embed", "mlp")])
@pytest.mark.parametrize("kind", [*KINDS[1:], "int4"])
def test_kernels_work_on_shards(runtime_on, kind, axes):
    runtime = runtime_on(fsdp=2, tp=2)
    weights = [Indexed(stored(kind, 2, 24, columns), jnp.int32(1)) for columns in (128, 100)]
    inputs = [normal(2, 3, columns) for columns in (128, 100)]
    multiply = jax.jit(lambda *pairs: [matmul(x, [w], axes, runtime)[0] for x, w in zip(*pairs, strict=True)])
    assert "elm_matmul" in multiply.lower(inputs, weights).as_text()
    for y, x, weight in zip(multiply(inputs, weights), inputs, weights, strict=True):
        assert_near(y, x @ exact(weight).T, 1e-5)


@pytest.mark.slow
def test_without_a_compiler_it_says_so_once_and_uses_xla(llama, tmp_path):
    script = f"import elm; m = elm.build_model(elm.load_config('{llama}', 'quantization=int8')); m([[3]]); m([[3, 4]])"
    environment = ONE_DEVICE | {"CXX": str(tmp_path / "missing")}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert result.stderr.count("could not be built") == 1
