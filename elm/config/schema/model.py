"""The `model`, `loader`, `sharding` and `quantization` sections."""

from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationInfo, field_validator, model_validator

from elm.config.schema.base import DType, InputPath, Regex, Section, word
from elm.config.schema.data import Sources

TaskName = Literal[
    "causal-lm",
    "sequence-classification",
    "seq2seq",
    "embedding",
    "image-text-to-text",
    "image-classification",
    "speech-to-text",
    "token-classification",
    "question-answering",
]
_RANKING = ("ndcg@10", "mrr@10", "recall@10")
_LABELS = ("accuracy", "f1", "micro_f1", "mse", "mae", "pearson", "spearman", "examples")
TASK_METRICS = {
    "sequence-classification": (*_LABELS, *_RANKING),
    "image-classification": _LABELS,
    "token-classification": ("f1", "precision", "recall", "accuracy", "examples"),
    "question-answering": ("exact_match", "f1", "examples"),
    "embedding": (*_RANKING, "queries", "documents"),
    "wer": ("wer", "cer", "words"),
}
"""What `elm eval` reports for the tasks with metrics of their own, so that a gate is checked without importing them."""
REGISTERED_TASKS: set[str] = set()
"""The names that `elm.register_task` has added."""

TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# transformers' old and new names for the special tokens that have no role.
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")


class ModelConfig(Section):
    name_or_path: InputPath
    """A hub id, a model's folder, a GGUF file, or a run's `checkpoints/STEP`."""
    checkpoint: InputPath | None = None
    """A `checkpoints/STEP` of a run that began with this model. Naming one as the model or the config sets it."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    tokenizer: InputPath | None = None
    """A hub id or folder to load the tokenizer from, instead of the model's."""
    chat_template: InputPath | None = None
    """`chatml`, `llama3` or a Jinja file that replaces the tokenizer's template. Exports keep it."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables passed to the chat template."""
    added_tokens: tuple[str, ...] = ()
    """Tokens to add. The embeddings are resized, and the new rows train, even with LoRA."""
    special_tokens: dict[str, str | tuple[str, ...]] = {}
    """Special tokens by role, such as `{pad_token: "<pad>"}`. Those that the tokenizer lacks are added."""
    config_overrides: dict[str, Any] = {}
    """Values that replace those of `config.json`. Exports keep them."""
    processor_overrides: dict[str, Any] = {}
    """Settings of the image processor, such as `{do_image_splitting: false}`. Exports keep them."""
    task: Annotated[Literal["auto", TaskName], word()] = "auto"
    """What the model is built for. `auto` reads it from `config.json`."""
    num_labels: PositiveInt | None = None
    """The number of classifier outputs; 1 gives a reward model. A stored head of another size is reinitialized."""
    adapter: InputPath | None = None
    """A PEFT LoRA folder or hub id."""
    from_scratch: bool = False
    """Initialize the checkpoint's architecture with random weights."""

    @field_validator("task", mode="wrap")
    @classmethod
    def _may_be_registered(cls, name: object, check: Callable[[object], str]) -> str:
        return name if isinstance(name, str) and name in REGISTERED_TASKS else check(name)

    @field_validator("added_tokens")
    @classmethod
    def _are_distinct(cls, tokens: tuple[str, ...]) -> tuple[str, ...]:
        if "" in tokens:
            raise ValueError("has an empty token.")
        if repeated := [token for token, count in Counter(tokens).items() if count > 1]:
            raise ValueError(f"has {repeated[0]!r} twice.")
        return tokens

    @field_validator("special_tokens")
    @classmethod
    def _have_roles(cls, tokens: dict[str, Any]) -> dict[str, Any]:
        for role, value in tokens.items():
            if role not in (*TOKEN_ROLES, *TOKEN_LISTS):
                raise ValueError(f"has the role {role}. The roles are {', '.join((*TOKEN_ROLES, *TOKEN_LISTS))}.")
            if isinstance(value, str) != (role in TOKEN_ROLES):
                raise ValueError(f"needs {'one token' if role in TOKEN_ROLES else 'a list of tokens'} for {role}.")
            if "" in ([value] if isinstance(value, str) else value):
                raise ValueError(f"has an empty token for {role}.")
        return tokens


class LoaderConfig(Section):
    dtype: DType = "auto"
    """The compute dtype. `auto` is bf16 where the hardware supports it natively, and otherwise fp32.

    On an older GPU, such as a T4, `auto` is fp16, unless the family is known to overflow it.
    """
    param_dtype: DType = "auto"
    """The dtype of the weights. `auto` is fp32 for trainable weights, and otherwise `dtype`.

    Outside training, if `dtype` is `auto` too, a bf16 checkpoint stays bf16 on any CPU.
    """
    precision: Annotated[Literal["default", "high", "highest"], word(fastest="default")] = "default"
    """The precision of fp32 matrix multiplication on accelerators."""
    attention: Annotated[Literal["auto", "vanilla", "flash"], word()] = "auto"
    """`flash` needs memory linear in the length; `vanilla` builds the whole score matrix."""


MX_BLOCK_SIZE = 32
RUNTIME_KEYS = {"kv_cache", "activations", "use_kernel"}
"""The keys of `quantization` that round no weights."""


class CalibrationConfig(Section):
    data: Sources
    """Texts or conversations like those that the model will see, in any form that `data.train` takes."""
    samples: PositiveInt = 128
    """The number of rows of `max_length` tokens to draw from `data`."""
    max_length: Annotated[int, Field(ge=2)] = 512
    """The number of tokens in a sample. Short examples are packed."""


class QuantizationConfig(Section):
    """How to quantize a model's weights and KV cache. It is the `quantization` section of a config.

    It is immutable, and an unknown key or an invalid value raises a `ValueError`.

    Example:
        config = elm.QuantizationConfig(dtype="int8", pattern="mlp")
        model = elm.Quantizer(config).quantize_linears(model)
    """

    dtype: Annotated[Literal["nf4", "int4", "mxfp4", "int8", "fp8", "ternary", "binary", "none"], word()] = "nf4"
    """The format of the weights."""
    block_size: PositiveInt = 64
    """The number of weights that share one scale. For mxfp4 it is always 32."""
    pattern: Regex = r"^(?!.*(?:embedding|norm)).*$"
    """A regular expression. A linear layer is quantized if its Hugging Face path contains a match."""
    simulate: bool = False
    """Keep full-precision weights and round them in each forward pass, for quantization-aware training."""
    use_kernel: bool = True
    """Multiply packed weights directly with a kernel. False dequantizes them with XLA."""
    activations: Annotated[Literal["auto", "exact", "int8"], word()] = "auto"
    """The inputs of packed weights. `auto` is int8 on a CPU and FP8 for FP8 checkpoints, but exact in training."""
    rounding: Annotated[Literal["auto", "nearest"], word()] = "auto"
    """`auto` fits `int4` to a decoder's activations on random tokens. `nearest` rounds it as training does."""
    calibration: CalibrationConfig | None = None
    """Samples on which to compensate for rounding errors, as GPTQ does."""
    kv_cache: Annotated[Literal["int8", "fp8"] | None, word()] = None
    """The format of the KV cache. A section with only this, `activations` and `use_kernel` quantizes no weights."""

    @model_validator(mode="before")
    @classmethod
    def _other_keys_keep_weights(cls, given: object) -> object:
        if not isinstance(given, dict) or not given:
            return given
        switched_off = {key for key in ("simulate", "calibration") if given.get(key) in (None, False)}
        asks_for_weights = given.keys() - switched_off - RUNTIME_KEYS
        return given if asks_for_weights else {**given, "dtype": "none"}

    @model_validator(mode="before")
    @classmethod
    def _default_mxfp4_block_size(cls, given: Any) -> object:
        is_mxfp4 = isinstance(given, dict) and str(given.get("dtype")).lower() == "mxfp4"
        return {"block_size": MX_BLOCK_SIZE, **given} if is_mxfp4 else given

    @field_validator("block_size")
    @classmethod
    def _suits_the_format(cls, size: int, info: ValidationInfo) -> int:
        if info.data.get("dtype") == "mxfp4" and size != MX_BLOCK_SIZE:
            raise ValueError(f"must be {MX_BLOCK_SIZE} for mxfp4, which is defined on blocks of that size.")
        return size

    @field_validator("calibration")
    @classmethod
    def _has_weights_to_round(cls, given: CalibrationConfig | None, info: ValidationInfo) -> CalibrationConfig | None:
        if given is not None and (info.data.get("dtype") == "none" or info.data.get("simulate")):
            raise ValueError("needs weights to pack, so it cannot go with `dtype: none` or `simulate`.")
        if given is not None and info.data.get("rounding") == "nearest":
            raise ValueError("decides the rounding, so it cannot go with `rounding: nearest`.")
        return given


AxisName = Annotated[Literal["dp", "fsdp", "ep", "tp", "sp", "pp"], word()]


class DistributedConfig(Section):
    coordinator_address: Annotated[str, Field(pattern=r".+:\d+$")] | None = None
    """`host:port` of process 0. It is detected under Slurm, Open MPI and Kubernetes, and on TPUs."""
    num_processes: PositiveInt | None = None
    """The number of processes on all hosts together."""
    process_id: NonNegativeInt | None = None
    """This process's index, from 0."""
    timeout_seconds: PositiveInt = 60
    """How long a process may be unresponsive before the others give up."""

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
    """The number of devices on each axis. One -1 takes the rest. `auto` fits in memory with the least communication."""
    dcn_axis_dims: tuple[PositiveInt, ...] | None = None
    """The number of slices on each axis, if a slow network joins several. `axis_dims` then describes one slice."""
    distributed: DistributedConfig | None = None
    """How processes find each other, if no launcher tells them."""
    auto_shard_model: bool = True
    """False replicates the weights on every device."""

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
            valid = [1 if size == -1 and axis != dims.index(-1) else size for axis, size in enumerate(dims)]
            raise ValueError(f"axis_dims {dims} may hold only one -1. {valid} would do.")
        return self


class AuxiliaryModelConfig(ModelConfig):
    """A second model of a run. It takes the run's `loader` and `sharding` unless it has its own."""

    loader: LoaderConfig | None = None
    """Replaces the run's `loader`."""
    sharding: ShardingConfig | None = None
    """Replaces the run's `sharding`."""
    quantization: QuantizationConfig | None = None
    """How this model is quantized."""
