"""Which modules around a trunk are known not to read its padding unannounced."""

from typing import Any

from torch import nn

from prenorm.acceleration.forwards import TrunkForward
from prenorm.acceleration.survey import class_of
from prenorm.runtime.internals import constant_when_compiled, has_own_forward
from prenorm.runtime.modules import qualified_name

_WRAPPERS = (
    *("torch.nn.modules.container.", "torch.nn.parallel.", "torch._dynamo."),
    *("peft.", "prenorm.pretrained."),
)
_SENTENCE_MODELS = "SentenceTransformer", "CrossEncoder", "SparseEncoder"
# The steps of sentence-transformers that mask the padding, or work token by token.
_SENTENCE_STEPS = (
    *("Router", "Transformer", "MLMTransformer", "CLIPModel", "StaticEmbedding"),
    *("Pooling", "WeightedLayerPooling", "SpladePooling", "LogitScore", "SparseStaticEmbedding"),
    *("Dense", "Normalize", "LayerNorm", "Dropout", "SparseAutoEncoder"),
)


def why_unskipped(holders: list[nn.Module], forward: TrunkForward) -> str | None:
    """Why the padding must be computed. `holders` runs from the whole model down to the trunk."""
    for number, holder in enumerate(holders):
        # Elsewhere, a sequence would hand the padding to whatever comes next in it.
        in_sentence_model = any(map(is_sentence_model, holders[:number]))
        passes_on = type(holder) is nn.Sequential and not in_sentence_model
        if passes_on or not (_is_harmless(holder) or forward.knows(holder)):
            return (
                f"{type(holder).__name__} may read the padding; if it does not, "
                f"accelerate only the {type(forward.module).__name__} inside"
            )
    return None


def is_sentence_model(module: nn.Module) -> bool:
    return _sentence_class(class_of(module)) in _SENTENCE_MODELS and not has_own_forward(module)


def unknown_step(steps: nn.Module) -> nn.Module | None:
    """The first step of a model of sentence-transformers that may read the padding."""
    for step in steps.children():
        name = _sentence_class(type(step))
        if name == "Router" or type(step) in (nn.Sequential, nn.ModuleDict):
            if (found := unknown_step(step)) is not None:
                return found
        elif name not in _SENTENCE_STEPS:
            return step
    return None


@constant_when_compiled
def _sentence_class(kind: type) -> str:
    return kind.__name__ if kind.__module__.startswith("sentence_transformers.") else ""


def _is_harmless(module: Any) -> bool:
    name = qualified_name(kind := class_of(module))
    if name.startswith("peft.peft_model."):  # prompts make the states longer than the caller's mask
        return not any(config.is_prompt_learning for config in module.peft_config.values())
    known = name.startswith(_WRAPPERS) or _sentence_class(kind) in _SENTENCE_STEPS
    return known or is_sentence_model(module)
