"""EasyDeL's names for what elm does: `import elm.easydel as ed`. `docs/easydel.md` lists them."""

from elm.easydel.auto_model import AutoEasyDeLModelForCausalLM
from elm.easydel.large_model import eLargeModel
from elm.easydel.names import AttentionMechanisms, EasyDeLBaseConfigDict, MoEMethods, PartitionAxis, QuantizationType
from elm.easydel.quantizer import EasyDeLQuantizationConfig, EasyQuantizer
from elm.infer.params import SamplingParams

__all__ = [
    "AttentionMechanisms",
    "AutoEasyDeLModelForCausalLM",
    "EasyDeLBaseConfigDict",
    "EasyDeLQuantizationConfig",
    "EasyQuantizer",
    "MoEMethods",
    "PartitionAxis",
    "QuantizationType",
    "SamplingParams",
    "eLargeModel",
]
