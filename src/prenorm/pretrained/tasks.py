"""The task models around a trunk, and which of its padding each of them reads.

A task's own code runs unchanged. Before it does, its forward tells the trunk what to keep.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

from prenorm.acceleration.forwards import Forward, Inputs
from prenorm.acceleration.holders import unknown_step
from prenorm.acceleration.survey import class_of
from prenorm.layer import ACCELERATED
from prenorm.pretrained.families.base import Table
from prenorm.runtime import internals

Read = Tensor | Literal[True] | None
"""Positions (B, T), all of them, or none."""


class _Current(threading.local):
    def __init__(self) -> None:
        self.task: TaskForward | None = None
        self.inputs: Inputs = {}
        self.reader: nn.Module | None = None  # a later step that may read all of the padding
        self.hidden: Tensor | None = None


current = _Current()


@contextmanager
def given(hidden: Tensor) -> Iterator[None]:
    """In this context a trunk returns these hidden states, so that a task's head runs alone."""
    current.hidden = hidden
    try:
        yield
    finally:
        current.hidden = None


def padding_read(padding: Tensor) -> Read:
    """The padded positions that the running task is about to read."""
    read = None if current.task is None else current.task.reads(current.inputs, padding)
    return read & padding if isinstance(read, Tensor) else read


def why_all_is_read(reader: nn.Module | None) -> str:
    if reader is None and current.task is not None:
        return f"{type(current.task.module).__name__} reads the padding in this call"
    return f"{type(reader).__name__} may read the padding"


def at(position: int | Tensor, padding: Tensor) -> Tensor:
    """True at this position, or at that of each sequence."""
    places = torch.arange(padding.shape[1], device=padding.device)
    if isinstance(position, int):
        return places == (position if position >= 0 else padding.shape[1] + position)
    return places == position.to(padding.device)[:, None]


class SentenceForward(Forward):
    """That of a model of sentence-transformers, whose steps the user may change at any time."""

    def run(self, inputs: Inputs) -> Any:
        before, current.reader = current.reader, unknown_step(self.module)
        try:
            return self.original(**inputs)
        finally:
            current.reader = before


class TaskForward(Forward):
    def run(self, inputs: Inputs) -> Any:
        before = current.task, current.inputs
        current.task, current.inputs = self, inputs
        try:
            return self.original(**inputs)
        finally:
            current.task, current.inputs = before

    def reads(self, inputs: Inputs, padding: Tensor) -> Read:
        """Unless a subclass knows better, as in CTC, whose decoding goes over all frames."""
        return True


class FirstToken(TaskForward):
    def reads(self, inputs: Inputs, padding: Tensor) -> Read:
        summary = getattr(self.module, "sequence_summary", None)  # ELECTRA's, which has a choice
        return at(0, padding) if getattr(summary, "summary_type", "first") == "first" else True


class LastToken(TaskForward):
    """It finds that by the tokens' ids, and not by the mask."""

    def reads(self, inputs: Inputs, padding: Tensor) -> Read:
        ids, pad = inputs.get("input_ids"), self.module.config.pad_token_id
        if ids is None or pad is None:
            return at(-1, padding)
        places = torch.arange(ids.shape[1], device=ids.device)
        return at(places.where(ids != pad, 0).amax(1), padding)


class Labels(TaskForward):
    """A loss over the tokens, of which only those labelled -100 are left out."""

    def reads(self, inputs: Inputs, padding: Tensor) -> Read:
        labels = inputs.get("labels")
        if labels is None:
            return None
        fits = isinstance(labels, Tensor) and labels.shape == padding.shape
        return (labels != -100).to(padding.device) if fits else True


class NextTokens(Labels):
    def run(self, inputs: Inputs) -> Any:
        if inputs.get("use_cache") is None:  # a language model's caller may count on its cache
            inputs = inputs | {"use_cache": self.module.config.use_cache}
        return super().run(inputs)

    def reads(self, inputs: Inputs, padding: Tensor) -> Read:
        labelled = True if "shift_labels" in inputs else super().reads(inputs, padding)
        return labelled.roll(-1, 1) if isinstance(labelled, Tensor) else labelled


class Spans(TaskForward):
    """A softmax runs along the sequence. The loss stays the model's, which counts the padding."""

    def reads(self, inputs: Inputs, padding: Tensor) -> Read:
        return None if inputs.get("start_positions") is None else True

    def run(self, inputs: Inputs) -> Any:
        as_dict, mask = inputs.get("return_dict"), inputs.get("attention_mask")
        output = super().run(inputs | {"return_dict": True})
        over_input = not any("decoder" in k and v is not None for k, v in inputs.items())
        for name in ("start_logits", "end_logits"):
            logits = output[name]
            if over_input and isinstance(mask, Tensor) and mask.shape == logits.shape:
                # -inf would make an empty sequence NaN.
                lowest = torch.finfo(logits.dtype).min
                output[name] = logits.masked_fill(mask.to(logits.device) == 0, lowest)
        as_dict = self.module.config.return_dict if as_dict is None else as_dict
        return output if as_dict else output.to_tuple()


# By the end of the class's name. None: it reads no padding, or masks it.
_TASKS: dict[str, type[TaskForward] | None] = {
    "LMHeadModel": NextTokens,
    **dict.fromkeys(["Model", "WithProjection", "ForConditionalGeneration"]),
    **dict.fromkeys(["ForImageClassification", "ForMaskedImageModeling", "ForAudioClassification"]),
    **dict.fromkeys(["Wav2Vec2ForCTC", "Wav2Vec2ForPreTraining", "ForXVector"], TaskForward),
    "ForAudioFrameClassification": TaskForward,
    **dict.fromkeys(["ForSequenceClassification", "ForMultipleChoice"], FirstToken),
    "ForNextSentencePrediction": FirstToken,
    **dict.fromkeys(["ForTokenClassification", "ForMaskedLM", "ForPreTraining"], Labels),
    "ForCausalLM": NextTokens,
    "ForQuestionAnswering": Spans,
}


def is_known(module: nn.Module) -> bool:
    """Other libraries wrap the forward that `accelerate` has set, and call it."""
    replaced = internals.has_own_forward(module) and ACCELERATED not in vars(module)
    return _is_task(class_of(module)) and not replaced


@internals.constant_when_compiled
def _is_task(kind: type) -> bool:
    return kind.__name__.endswith(tuple(_TASKS))


def forward_for(module: nn.Module, table: Table) -> Forward | None:
    task = next(task for end, task in _TASKS.items() if class_of(module).__name__.endswith(end))
    if task is FirstToken and table.caches:
        task = LastToken
    return None if task is None else task(module)
