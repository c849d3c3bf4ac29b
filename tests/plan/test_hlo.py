import jax
import jax.numpy as jnp
import numpy as np

from elm.ops.scopes import kernel_scope, trips_scope
from elm.plan.hlo import count_work


def work_of(function, *inputs):
    return count_work(jax.jit(function).lower(*inputs).compile().as_text(), 8)


def test_products_count_once_for_each_trip_of_their_loops():
    def function(x, weights, count):
        def layers(_, x):
            with kernel_scope("a kernel"):
                return jax.lax.scan(lambda x, weight: (jnp.tanh(x @ weight), None), x, weights)[0]

        with trips_scope(3):
            return jax.lax.fori_loop(0, count, layers, x)

    work = work_of(function, np.ones((4, 16), "f4"), np.ones((5, 16, 16), "f4"), 2)
    assert (work.flops, work.recomputed_flops, work.kernels) == (3 * 5 * 2 * 4 * 16 * 16, 0, {"a kernel"})


def test_recomputed_products_are_told_apart():
    layer = jax.checkpoint(lambda x, weight: (jnp.tanh(x @ weight), None))
    function = jax.value_and_grad(lambda x, weights: jax.lax.scan(layer, x, weights)[0].sum())
    work = work_of(function, np.ones((4, 16), "f4"), np.ones((5, 16, 16), "f4"))
    assert work.flops == 3 * work.recomputed_flops == 3 * 5 * 2 * 4 * 16 * 16


def test_collectives_count_the_bytes_that_a_ring_sends():
    def exchange(x):
        gathered = jax.lax.all_gather(x, "b", tiled=True)
        return jax.lax.psum_scatter(jnp.sin(jax.lax.psum(gathered, "a")), "b", tiled=True)

    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("a", "b"))
    split = jax.P(("a", "b"))
    work = work_of(jax.shard_map(exchange, mesh=mesh, in_specs=split, out_specs=split), np.ones(800, "f4"))
    # The gathered array has 1,600 bytes.
    assert work.bytes_by_collective == {"all-gather": 1200, "all-reduce": 1600, "reduce-scatter": 1200}


def test_a_branch_and_a_loop_of_unknown_count_wait_for_the_host():
    def function(x, count):
        x = jax.lax.fori_loop(0, 5, lambda _, x: jax.lax.cond(x[0, 0] > 0, lambda: x @ x, lambda: jnp.sort(x)), x)
        return jax.lax.fori_loop(0, count, lambda _, x: x @ x, x)

    assert sorted(work_of(function, np.ones((256, 256), "f4"), 2).host_waits.values()) == [1, 5]


def test_only_the_slices_that_are_read_or_written_count_as_traffic():
    def function(stack, layer):
        return stack.at[layer].set(jnp.sin(stack[layer + 1]))

    lowered = jax.jit(function, donate_argnums=0).lower(np.ones((100, 1000), "f4"), 2)
    assert 2 * 4000 <= count_work(lowered.compile().as_text(), 1).moved_bytes < 6 * 4000
