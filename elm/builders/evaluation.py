"""From a config to the scores of its tasks. Every task is found and its data read before the weights load."""

from elm.builders.model import ModelBuilder
from elm.builders.tokenizer import load_chat
from elm.config import RunConfig
from elm.data import perplexity_windows
from elm.errors import ConfigError
from elm.evaluate import Results
from elm.evaluate.perplexity import perplexity
from elm.models.causal_lm import CausalLM


def evaluate(config: RunConfig) -> Results:
    models = ModelBuilder.of(config)
    if config.eval.tasks != ("perplexity",):
        raise ConfigError("takes only perplexity.", "eval.tasks")
    chat = load_chat(config.model, models.description)
    size = 2 * models.layout.ways("batch")
    windows = perplexity_windows(config.data, chat, config.eval.max_length, size=size, trainer=config.trainer)
    model = models.build()
    assert isinstance(model, CausalLM)
    return {"perplexity": perplexity(model, windows)}
