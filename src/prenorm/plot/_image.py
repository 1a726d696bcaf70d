"""Reads an image, and finds the grid of patches that covers it."""

import math

import numpy as np
from PIL.Image import Image

from ._inputs import Array, Floats, as_floats, as_tensor


def read_image(image: Image | Array) -> Floats:
    """(height, width, 3 or 4), from 0 to 1."""
    tensor = as_tensor(
        np.array(image.convert("RGB")) if isinstance(image, Image) else image, "image"
    )
    pixels = as_floats(tensor)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.ndim == 3 and pixels.shape[-1] not in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[-1] not in (1, 3, 4) or pixels.size == 0:
        raise ValueError(
            "image must be (height, width), (height, width, C) or (C, height, width) with C of"
            f" 1, 3 or 4; got {tuple(tensor.shape)}"
        )
    if not tensor.is_floating_point():
        pixels = pixels / np.float32(255)
    low, high = pixels.min(), pixels.max()
    if low < 0 or high > 1:  # normalized for a model
        pixels = (pixels - low) / ((high - low) or 1)
    return pixels.repeat(3, axis=-1) if pixels.shape[-1] == 1 else pixels


def find_patches(
    length: int, leading_tokens: int, patches: tuple[int, int] | None, height: int, width: int
) -> tuple[int, int]:
    """The grid, as (rows, columns), of the tokens that follow the leading ones."""
    if not 0 <= leading_tokens < length:
        raise ValueError(f"leading_tokens must be from 0 to {length - 1}, got {leading_tokens}")
    count = length - leading_tokens
    found = f"{length} tokens less {leading_tokens} leading leave {count} patches"
    if patches is not None:
        if np.shape(patches) != (2,) or min(patches) < 1 or math.prod(patches) != count:
            raise ValueError(f"{found}, so patches={patches} is not their (rows, columns)")
        return patches

    # Either the patches are square in this image, or the model saw it resized to a square.
    rows, side = math.isqrt(count * height // width), math.isqrt(count)
    guesses = {(rows, rows * width // height), (side, side)}
    fitting = sorted(guess for guess in guesses if math.prod(guess) == count)
    if len(fitting) != 1:
        problem = f"could be {fitting[0]} or {fitting[1]} on" if fitting else "do not tile"
        raise ValueError(
            f"{found}, which {problem} an image of {height} x {width}."
            " Check leading_tokens, or give patches=(rows, columns)"
        )
    return fitting[0]
