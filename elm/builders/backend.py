"""The one step with lasting effects that comes before a config is resolved."""

import jax

from elm.config import ShardingConfig
from elm.parallel.compilation import enable_compile_cache
from elm.parallel.heap import use_one_arena
from elm.parallel.hosts import join_hosts
from elm.process import sizing_xla_threads


def start_backend(config: ShardingConfig) -> None:
    """Set JAX up, and join the cluster if there is one. Resolving uses the devices, and after that it is too late."""
    use_one_arena()
    enable_compile_cache()
    with sizing_xla_threads():
        join_hosts(config.distributed)
        jax.devices()
