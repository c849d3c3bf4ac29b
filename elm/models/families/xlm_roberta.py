"""XLM-RoBERTa: RoBERTa with a multilingual vocabulary."""

from dataclasses import replace

from elm.models.families import bert, roberta

FAMILY = replace(roberta.FAMILY, model_type="xlm-roberta", classes=bert.classes("XLMRoberta"))
