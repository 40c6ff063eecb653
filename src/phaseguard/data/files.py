"""Decoding image files."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import loky
import numpy as np
from PIL import Image, ImageOps

from phaseguard.errors import InputError, first_line
from phaseguard.plugins import import_extra

_KINDS = "avif bmp gif jfif jpeg jpg pbm pgm png pnm ppm tif tiff webp"
SUFFIXES = {f".{kind}" for kind in _KINDS.split()}
_LEAST_BYTES_FOR_THREADS = 20_000
"""Smaller files spend their time in Python, where threads only wait for each other."""


@dataclass(frozen=True)
class Files:
    labelled: Sequence[tuple[Path, int]]
    image_size: int | None

    def __len__(self) -> int:
        return len(self.labelled)

    def name(self, row: int) -> str:
        return str(self.labelled[row][0])

    def read(self, rows: Sequence[int]) -> list[tuple[np.ndarray, int]]:
        first = self.labelled[rows[0]][0]
        if not first.exists() or first.stat().st_size < _LEAST_BYTES_FOR_THREADS:
            return self._decode_all(rows)
        threads = min(len(rows), loky.cpu_count())
        with ThreadPoolExecutor(threads) as pool:
            return list(chain(*pool.map(self._decode_all, np.array_split(rows, threads))))

    def _decode_all(self, rows: Any) -> list[tuple[np.ndarray, int]]:
        chosen = (self.labelled[row] for row in rows)
        return [(_decode(path, self.image_size), label) for path, label in chosen]


def _decode(path: Path, image_size: int | None) -> np.ndarray:
    try:
        with Image.open(path) as image:
            if _has_deep_colour(image):
                return _deep_colour(path, image_size)
            ImageOps.exif_transpose(image, in_place=True)
            return image_array(image, image_size)
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path} ({first_line(error)}).") from None


def image_array(image: Image.Image, image_size: int | None) -> np.ndarray:
    """(H, W, C) pixels, grey or RGB; 16-bit grey keeps its depth."""
    if image.mode == "F":
        raise ValueError("floating-point images have no known range; pass them as an array")
    deep = image.mode.startswith("I")
    image = image.convert("I") if deep else _grey_or_rgb(image)
    if image_size is not None:
        image = ImageOps.fit(image, (image_size, image_size), Image.Resampling.BILINEAR)
    pixels = np.atleast_3d(np.asarray(image))
    if deep and not 0 <= pixels.min() <= pixels.max() <= 65535:
        raise ValueError("its values exceed 16 bits; pass the images as an array")
    return pixels.astype(np.uint16) if deep else pixels


def _grey_or_rgb(image: Image.Image) -> Image.Image:
    mode = image.mode
    if image.has_transparency_data:
        # The colour under a transparent pixel is arbitrary, and often that of the drawing itself.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    grey = mode in ("1", "L", "LA") or (
        mode in ("P", "PA") and not np.ptp(np.asarray(image.convert("RGB")), axis=2).any()
    )
    wanted = "L" if grey else "RGB"
    return image if image.mode == wanted else image.convert(wanted)


def _has_deep_colour(image: Any) -> bool:
    """Pillow would keep only the upper 8 bits."""
    if image.mode not in ("RGB", "RGBA") or not image.tile:
        return False
    layout = image.tile[0][3]
    if image.format == "PPM":
        return isinstance(layout[-1], int) and layout[-1] > 255
    return image.format in ("PNG", "TIFF") and ";16" in str(layout)


def _deep_colour(path: Path, image_size: int | None) -> np.ndarray:
    cv2 = import_extra("cv2", f"The 16-bit colour image {path}")
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)
    if pixels is None:
        raise ValueError("its data is damaged")
    planes = (Image.fromarray(pixels[:, :, channel]) for channel in (2, 1, 0))
    return np.concatenate([image_array(plane, image_size) for plane in planes], 2)
