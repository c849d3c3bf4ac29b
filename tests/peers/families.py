"""Tiny checkpoints of every family, written by transformers."""

from copy import deepcopy

import torch
import transformers

from elm.models.family import families
from tests.tiny_configs import COMMON, DECODERS, ENCODERS, HEADLESS, SEQ2SEQ
from tests.tokenizer import write_tokenizer

AUTO = {
    "causal-lm": transformers.AutoModelForCausalLM,
    "sequence-classification": transformers.AutoModelForSequenceClassification,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "embedding": transformers.AutoModel,
    "token-classification": transformers.AutoModelForTokenClassification,
    "question-answering": transformers.AutoModelForQuestionAnswering,
}


def class_of(config, task):
    """transformers' auto classes lack a few that it has."""
    if task in AUTO and type(config) in AUTO[task]._model_mapping:
        return AUTO[task]._model_mapping[type(config)]
    return getattr(transformers, families()[config.model_type].classes[task])


def write_checkpoint(folder, name, task, **changes):
    """Return transformers' model. No norm or bias keeps its trivial starting value."""
    settings = COMMON | (DECODERS | HEADLESS | ENCODERS | SEQ2SEQ)[name] | {"num_labels": 3} | changes
    settings |= {"num_labels": 2} if task == "question-answering" else {}
    config = transformers.AutoConfig.for_model(
        name if name in families() else name.partition("-")[0], **deepcopy(settings)
    )
    torch.manual_seed(0)
    model = class_of(config, task)._from_config(config, attn_implementation="eager").float().eval()
    if name == "t5-gated":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for weight in model.parameters():
        weight.data = (
            weight.data + 0.2 * torch.randn_like(weight) if weight.ndim == 1 else 0.2 * torch.randn_like(weight)
        )
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar", "expert_bias", "final_logits_bias")):
            buffer += 0.2 * torch.randn_like(buffer)
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.padding_idx = None  # Or its row would get no gradient.
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model


def reload(folder, task, **options):
    kind = class_of(transformers.AutoConfig.from_pretrained(folder), task)
    model, report = kind.from_pretrained(folder, attn_implementation="eager", output_loading_info=True, **options)
    assert not any(report.values()), report
    return model
