"""The `sharding` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from elm.config.schema.base import Section, word

AxisName = Annotated[Literal["dp", "fsdp", "ep", "tp", "sp", "pp"], word()]


class DistributedConfig(Section):
    coordinator_address: Annotated[str, Field(pattern=r".+:\d+$")] | None = None
    """`host:port` of process 0. Under Slurm, Open MPI, Kubernetes and on TPUs it is found without being given."""
    num_processes: PositiveInt | None = None
    """Processes in the run, on all hosts."""
    process_id: NonNegativeInt | None = None
    """This process's number, from 0."""
    timeout_seconds: PositiveInt = 60
    """How long a process may be silent before the others give up."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.process_id is not None and (self.coordinator_address is None or self.num_processes is None):
            raise ValueError("process_id needs coordinator_address and num_processes beside it.")
        if self.process_id is not None and self.process_id >= (self.num_processes or 0):
            raise ValueError(f"process_id counts from 0, so it must be below num_processes, {self.num_processes}.")
        return self


class ShardingConfig(Section):
    axis_names: tuple[AxisName, ...] = ("dp", "fsdp", "ep", "tp", "sp")
    """The mesh's axes, in any order."""
    axis_dims: tuple[int, ...] | Literal["auto"] = (1, -1, 1, 1, 1)
    """Devices along each axis. One -1 takes all that are left. `auto` fits the memory with least exchange."""
    dcn_axis_dims: tuple[PositiveInt, ...] | None = None
    """Slices along each axis, where a slow network joins several. `axis_dims` then describes one slice."""
    distributed: DistributedConfig | None = None
    """How several processes find each other, where no launcher says."""
    auto_shard_model: bool = True
    """False keeps a whole copy of the weights on every device."""

    @model_validator(mode="after")
    def _axes_agree(self) -> Self:
        if len(set(self.axis_names)) < len(self.axis_names):
            raise ValueError(f"axis_names {list(self.axis_names)} names an axis twice.")
        if self.dcn_axis_dims is not None and len(self.dcn_axis_dims) != len(self.axis_names):
            raise ValueError(f"dcn_axis_dims needs one size for each of {list(self.axis_names)}.")
        if self.axis_dims == "auto":
            return self
        dims = list(self.axis_dims)
        if len(dims) != len(self.axis_names):
            raise ValueError(f"axis_dims {dims} needs one size for each of {list(self.axis_names)}.")
        if any(size < 1 and size != -1 for size in dims):
            raise ValueError(f"axis_dims {dims} takes sizes of 1 or more, or -1.")
        if dims.count(-1) > 1:
            mended = [1 if size == -1 and at != dims.index(-1) else size for at, size in enumerate(dims)]
            raise ValueError(f"axis_dims {dims} may hold only one -1. {mended} would do.")
        return self
