"""The families of `transformers` on our blocks, and `load`, `convert` and `save`."""

try:
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "transformers":
        raise
    raise ModuleNotFoundError(
        'prenorm.pretrained needs transformers: pip install "prenorm[pretrained]"', name=error.name
    ) from None

from prenorm.pretrained.format1 import upgrade_adapter
from prenorm.pretrained.loading import convert, load
from prenorm.pretrained.module import Pretrained
from prenorm.pretrained.saving import save

__all__ = ["Pretrained", "convert", "load", "save", "upgrade_adapter"]
