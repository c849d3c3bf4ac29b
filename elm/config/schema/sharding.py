"""The `sharding` section."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from elm.config.schema.base import Section, word

AxisName = Annotated[Literal["dp", "fsdp", "ep", "tp", "sp", "pp"], word()]


class ShardingConfig(Section):
    axis_names: tuple[AxisName, ...] = ("dp", "fsdp", "ep", "tp", "sp")
    """The mesh's axes, in any order."""
    axis_dims: tuple[int, ...] | Literal["auto"] = (1, -1, 1, 1, 1)
    """Devices along each axis. One -1 takes all that are left."""
    auto_shard_model: bool = True
    """False keeps a whole copy of the weights on every device."""

    @model_validator(mode="after")
    def _axes_agree(self) -> Self:
        if len(set(self.axis_names)) < len(self.axis_names):
            raise ValueError(f"axis_names {list(self.axis_names)} names an axis twice.")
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
