"""Frames in formats that know nothing of medicine: pictures and HDF5."""

import warnings
from pathlib import Path

import h5py
import numpy as np
from PIL import Image, ImageSequence

from data_tools.errors import InputError, check_shape
from data_tools.io.frames import Frames, grey
from data_tools.io.labels import COLOUR_FLAG, MOST_LABELS

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")
HDF5_SUFFIXES = (".h5", ".hdf5")


def read_picture(path: Path, as_labels: bool = False) -> Frames:
    """`as_labels` keeps a mask's palette indices or colours apart, whatever their brightness."""
    with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
        image = Image.open(path, formats=["PNG", "JPEG", "TIFF", "BMP"])
    with image:
        count = getattr(image, "n_frames", 1)
        check_shape(path, (count, *image.size))
        if image.format == "JPEG" and image.getexif().get(0x0112, 1) != 1:
            raise InputError(
                f"{path}: has an EXIF rotation, which programs apply differently. Save it as PNG."
            )
        pages = (
            _labels(one) if as_labels else _shades(one) for one in ImageSequence.Iterator(image)
        )
        first = next(pages)
        pixels = np.empty((count, *first.shape), first.dtype)
        pixels[0] = first
        for index, page in enumerate(pages, 1):
            pixels = pixels.astype(np.result_type(pixels, page), copy=False)
            pixels[index] = page
        return Frames(pixels, indexed=pixels.dtype == np.uint32)


def _shades(page: Image.Image) -> np.ndarray:
    if page.mode in ("L", "I", "F") or page.mode.startswith("I;16"):
        return np.asarray(page)
    return grey(np.asarray(page.convert("RGB")))


def _labels(page: Image.Image) -> np.ndarray:
    """Labels that are never shades are uint32."""
    if page.mode not in ("P", "RGB", "RGBA", "LA"):
        return _shades(page)
    colours = np.asarray(page.convert("RGBA")).astype(np.uint32)
    rgb = colours[..., :3] * colours[..., 3:] // 255
    if not np.ptp(rgb, axis=-1).any() and not rgb.min():
        return rgb[..., 0].astype(np.uint8)
    if page.mode == "P":
        return np.asarray(page).astype(np.uint32)
    packed = (rgb[..., 0] << 16 | rgb[..., 1] << 8 | rgb[..., 2]).astype(np.uint32)
    if len(np.unique(packed)) > MOST_LABELS:
        return rgb.max(axis=-1).astype(np.uint8)
    return np.where(packed > 0, packed | COLOUR_FLAG, 0).astype(np.uint32)


def read_hdf5(path: Path) -> Frames:
    with h5py.File(path) as file:
        datasets: dict[str, h5py.Dataset] = {}
        file.visititems(
            lambda name, item: datasets.update({name: item} if hasattr(item, "shape") else {})
        )
        if any(one.external or one.is_virtual for one in datasets.values()):
            raise InputError(f"{path}: keeps its data in other files. Save it as one file.")
        images = [one for name, one in datasets.items() if one.ndim in (2, 3) and name != "affine"]
        dataset = datasets.get("frames", images[0] if len(images) == 1 else None)
        if dataset is None or dataset.ndim not in (2, 3):
            raise InputError(f"{path}: needs a dataset `frames` of shape (frames, rows, columns).")
        for one in (dataset, *(datasets[n] for n in ("affine", "spacing_mm") if n in datasets)):
            check_shape(path, one.shape)
        given = {**datasets, **file.attrs, **dataset.attrs}
        spacing, affine = (
            np.array(given[name], float) if name in given else None
            for name in ("spacing_mm", "affine")
        )
        frames = np.asarray(dataset).reshape(-1, *dataset.shape[-2:])
    if affine is not None:
        placed = Frames.of_volume(frames.T, affine)
        if spacing is not None and not np.allclose(
            spacing, np.linalg.norm(affine[:3, :2], axis=0), rtol=0.01
        ):
            raise InputError(f"{path}: its spacing_mm and its affine disagree. Keep the right one.")
        return placed
    return Frames(frames, None if spacing is None else np.broadcast_to(spacing, 2))
