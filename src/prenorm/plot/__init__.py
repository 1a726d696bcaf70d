"""Pictures of attention maps. Takes tensors and labels, and knows no model."""

from importlib import import_module
from typing import TYPE_CHECKING

from ._page import Page, html

__all__ = ["Page", "grid", "heatmap", "html", "overlay"]

if TYPE_CHECKING:
    from ._pictures import grid, heatmap, overlay
else:

    def __getattr__(name: str) -> object:
        # Imported on first use, because matplotlib is optional and `html` does without it.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            import_module("matplotlib")
        except ImportError as error:
            raise ImportError(
                f'prenorm.plot.{name} needs matplotlib: pip install "prenorm[plot]"'
            ) from error
        return getattr(import_module("._pictures", __name__), name)
