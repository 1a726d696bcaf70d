"""Which tokenizer, processor and pooling go into a folder with a model: never another model's."""

import tempfile
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from prenorm.pretrained import files
from prenorm.pretrained.files import CONFIG, PROCESSOR, TOKENIZER, TOKENIZER_TABLES, Files


def tokenizer_files(tokenizer: Any, config: Any) -> Files:
    """The files of the user's tokenizer or processor, if it fits the model."""
    if not hasattr(tokenizer, "save_pretrained") or isinstance(tokenizer, nn.Module):
        raise TypeError(
            f"tokenizer must be a tokenizer or a processor; got {type(tokenizer).__name__}"
        )
    inner, rows = getattr(tokenizer, "tokenizer", tokenizer), getattr(config, "vocab_size", 0)
    if hasattr(inner, "get_vocab") and _size(inner) > rows:
        raise ValueError(
            f"the tokenizer has {_size(inner)} tokens, and the model has embeddings for {rows}. "
            "Call model.shell.resize_token_embeddings(len(tokenizer))."
        )
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def choose(
    given: Files, source: Files, folder: Path, config: Any, *, foreign: bool, copy: bool
) -> tuple[Files, set[str]]:
    """The files to write into `folder`, and the names of those to remove from it.

    Of each kind, what the user gave comes first, then what the folder has, then the source's.

    Args:
        source: the files of the checkpoint that the model came from.
        foreign: whether the folder holds a checkpoint that this model neither read nor wrote. What
            stands beside that must be the same as in `source`.
        copy: whether `source` is to be copied, or only compared.
    """
    there, rows = files.read(folder), getattr(config, "vocab_size", None)
    write, remove = dict(given), set()
    sentence = {*files.SENTENCE, *(name for name in source | there if "/" in name)}
    for kind, names in (("tokenizer", TOKENIZER), ("processor", PROCESSOR), ("pooling", sentence)):
        new, theirs, ours = (_only(each, names) for each in (given, there, source))
        if new:
            remove |= theirs.keys() - new.keys()
        elif theirs:
            if foreign and theirs != ours and not (ours and _alike(kind, there, source)):
                hint = "" if kind == "pooling" else f", or pass this model's {kind} as tokenizer="
                raise ValueError(
                    f"{folder} holds another checkpoint, whose {kind} ({min(theirs)}) is not known "
                    f"to be this model's. Save to another folder{hint}."
                )
            if kind == "tokenizer":
                _check_fit(folder, there, source, config)
        elif kind == "tokenizer" and ours and copy:
            if files.setting(source, "vocab_size") in (rows, None):
                write |= ours | _only(source, set(TOKENIZER_TABLES))
            else:
                message = "the embeddings were resized, so no tokenizer is saved: pass tokenizer="
                warnings.warn(message, stacklevel=3)
        elif copy:
            write |= ours
    return write, remove


def _check_fit(folder: Path, there: Files, source: Files, config: Any) -> None:
    rows = getattr(config, "vocab_size", 0)
    before = files.setting(there, "vocab_size") or files.setting(source, "vocab_size") or rows
    if before == rows and _only(there, TOKENIZER) == _only(source, TOKENIZER):
        return
    size = _size(
        _open(transformers.AutoTokenizer, {CONFIG: config.to_json_string().encode()} | there)
    )
    # There may be spare rows, but not because the tokenizer dates from before they were added.
    if size > rows or (before != rows and size != rows and size <= before):
        raise ValueError(
            f"the tokenizer in {folder} has {size} tokens, and the model has embeddings for "
            f"{rows}. Pass the model's tokenizer as tokenizer=."
        )


def _alike(kind: str, one: Files, other: Files) -> bool:
    """Whether files that differ do the same, as after `save_pretrained` has rewritten them."""

    def behaviour(contents: Files) -> object:
        if kind == "processor":
            processor = _open(transformers.AutoProcessor, contents)
            return getattr(processor, "feature_extractor", processor).to_dict()
        tokenizer = _open(transformers.AutoTokenizer, contents)
        limits = tokenizer.model_max_length, tokenizer.padding_side, tokenizer.truncation_side
        vocabulary = tokenizer.get_vocab()
        words = " ".join(sorted(vocabulary)[:: len(vocabulary) // 100 + 1])
        probe = f"{words} {words.upper()} Café's 12 中文\n"  # shows casing and splitting
        return vocabulary, tokenizer(probe, verbose=False)["input_ids"], limits

    return kind != "pooling" and behaviour(one) == behaviour(other)


def _open(auto: Any, contents: Files) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        files.write(contents, Path(folder))
        return auto.from_pretrained(folder, trust_remote_code=False)


def _size(tokenizer: Any) -> int:
    return int(max(tokenizer.get_vocab().values())) + 1


def _only(contents: Files, names: Collection[str]) -> Files:
    return {name: content for name, content in contents.items() if name in names}
