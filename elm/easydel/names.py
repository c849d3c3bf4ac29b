"""The enumerations and holders that EasyDeL's calls take, and their values as a config holds them."""

from enum import Enum, StrEnum
from typing import Any

import numpy as np

from elm.config.document import Key, map_leaves


class AttentionMechanisms(StrEnum):
    AUTO = "auto"
    VANILLA = "vanilla"
    FLASH_ATTN2 = "flash_attn2"
    CUDA_FLASH_ATTN2 = "cuda_flash_attn2"
    RING = "ring"
    SPLASH = "splash"
    BLOCKSPARSE = "blocksparse"
    BLOCKWISE = "blockwise"
    CUDNN = "cudnn"
    SDPA = "sdpa"
    PAGED_ATTENTION = "page_attention"
    RAGGED_PAGE_ATTENTION_V2 = "ragged_page_attention_v2"
    RAGGED_PAGE_ATTENTION_V3 = "ragged_page_attention_v3"
    UNIFIED_ATTENTION = "unified_attention"


class MoEMethods(StrEnum):
    FUSED_MOE = "fused_moe"
    STANDARD_MOE = "standard_moe"
    DENSE_MOE = "dense_moe"


class QuantizationType(StrEnum):
    NF4 = "nf4"
    MXFP4 = "mxfp4"
    INT8 = "int8"
    TERNARY = "ternary"
    BINARY = "binary"


class EasyDeLBaseConfigDict(dict[str, Any]):
    """Keys of `base_config.values`."""


class PartitionAxis(dict[str, Any]):
    """It has no effect: elm's own rules place each array."""


def as_settings(values: Any) -> Any:
    """A copy with dtypes, enumerations and JAX's precisions spelled as a file would have them."""

    def spell(_: Key, leaf: Any) -> Any:
        if isinstance(leaf, Enum):
            return leaf.value if isinstance(leaf.value, str) else leaf.name.lower()
        return np.dtype(leaf).name if isinstance(leaf, type | np.dtype) else leaf

    return map_leaves(spell, values)
