"""The files of a checkpoint beside its weights: which they are, and how they are read."""

import json
import os
import re
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

Files = dict[str, bytes]
"""Contents by path within the folder."""

CONFIG = "config.json"
TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "bpe.codes", "chat_template.jinja"),
    *("spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model"),
    *("tokenizer.model", "spm_char.model", "prophetnet.tokenizer"),
)
# A few tokenizers read these too. On their own they may be anyone's, so they are only ever copied.
TOKENIZER_TABLES = (
    *("normalizer.json", "dict.txt", "emoji.json", "entity_vocab.json", "byte_maps.json"),
    *("word_shape.json", "word_pronunciation.json"),
)
PROCESSOR = ("preprocessor_config.json", "processor_config.json")
SENTENCE = (
    "modules.json",
    "config_sentence_transformers.json",
    *(
        f"sentence_{family}_config.json"
        for family in ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
    ),
)
_ALL = (CONFIG, *TOKENIZER, *TOKENIZER_TABLES, *PROCESSOR, *SENTENCE)
_SNAPSHOT = re.compile(r"(.*)/models--[^/]+/snapshots/([0-9a-f]{40})/?(.*)")


def read(folder: Path) -> Files:
    paths = [folder / name for name in _ALL]
    paths += [path for name in _module_folders(folder) for path in (folder / name).rglob("*")]
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in paths if p.is_file()}


def fetch(name: str, folder: Path, token: str | bool | None = None) -> bool:
    """If `folder` is where the hub's cache keeps `name`, download these files of the same commit.

    Returns False if the hub was needed and could not be reached.
    """
    snapshot = _SNAPSHOT.fullmatch(folder.as_posix())
    if not snapshot or os.path.isdir(name):
        return True
    cache, commit, subfolder = snapshot.groups()

    def download(patterns: list[str]) -> None:
        within = [Path(subfolder, pattern).as_posix() for pattern in patterns]
        snapshot_download(
            name, revision=commit, cache_dir=cache, token=token, allow_patterns=within
        )

    try:
        download(list(_ALL))
        if modules := _module_folders(folder):
            download([f"{module}/*" for module in modules])
    except (LocalEntryNotFoundError, OfflineModeIsEnabled):
        return False
    return True


def stamp(folder: Path) -> tuple[int, int] | None:
    """What tells the checkpoint in this folder from any that is written there later."""
    if not (folder / CONFIG).is_file():
        return None
    status = (folder / CONFIG).stat()
    return status.st_ino, status.st_mtime_ns


def setting(files: Files, name: str) -> Any:
    return json.loads(files.get(CONFIG, b"{}")).get(name)


def write(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _module_folders(folder: Path) -> list[str]:
    """Where sentence-transformers keeps the steps after the encoder: pooling, `Dense`."""
    if not (folder / "modules.json").is_file():
        return []
    paths = [Path(module["path"]) for module in json.loads((folder / "modules.json").read_bytes())]
    return [p.as_posix() for p in paths if p.parts and not p.anchor and ".." not in p.parts]
