"""Trains one variant into a run folder, keeping the weights that validate best."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from data_tools.errors import InputError
from data_tools.nn import Tensor, loop
from data_tools.runs import Run
from data_tools.settings import Execution
from data_tools.splits import three_way_split
from data_tools.ultrasound_records import Frame, UltrasoundRecords
from landmark_net.batches import LandmarkBatches
from landmark_net.decoding import find_peaks
from landmark_net.figures import Overlay, overlay_figure
from landmark_net.gan import LandmarkGan
from landmark_net.inference import KIND, NETWORK, maps_function
from landmark_net.settings import LandmarkSettings

_SHOWN = 4


def train_landmarks(
    records: UltrasoundRecords,
    folder: Path,
    settings: LandmarkSettings,
    execution: Execution = Execution(),
) -> Run:
    split = three_way_split(
        records.patients, settings.validation_share, settings.test_share, settings.split_seed
    )
    training, validation = records.frames(split["train"]), records.frames(split["validation"])
    if settings.sigma_mm < 0.5 * records.canvas.spacing_mm:
        raise InputError(f"--sigma_mm={settings.sigma_mm}: is under half a pixel of the records.")
    model = {
        "canvas": asdict(records.canvas),
        "mean_shape": np.mean([frame.points for frame in training], axis=0).round(4).tolist(),
        "seen_frames": sorted({frame.pixel_hash for frame in training + validation}),
    }
    run = Run.start(folder, KIND, settings, records, split, model)
    with loop.strategy_for(execution, settings.batch_size).scope():
        gan = LandmarkGan(settings, records.canvas.size)
    maps_of = maps_function(gan.detector, records.canvas.size)
    loop.train(
        gan,
        LandmarkBatches(records, training, settings),
        lambda _: _validate(gan, maps_of, records, validation),
        folder=folder / NETWORK,
        steps=settings.steps,
        execution=execution,
        description=run.describe(),
        report_every=settings.validate_every,
    )
    return run


def _validate(
    gan: LandmarkGan,
    maps_of: Callable[[Tensor], Tensor],
    records: UltrasoundRecords,
    frames: Sequence[Frame],
) -> loop.Report:
    spacing, size = records.canvas.spacing_mm, gan.settings.batch_size
    errors, peaks, overlays = [], [], []
    for start in range(0, len(frames), size):
        batch = frames[start : start + size]
        pixels = np.stack([records.pixels(frame) for frame in batch])
        maps = maps_of(pixels[..., None] / np.float32(255))["maps"].numpy()
        for index, frame in enumerate(batch):
            points, peak = find_peaks(np.nan_to_num(maps[index]), gan.settings.sigma_mm / spacing)
            peaks.append(peak)
            errors.append(spacing * np.linalg.norm(points - frame.points, axis=1).mean())
            if (start + index) % -(-len(frames) // _SHOWN) == 0:
                title = f"{errors[-1]:.2f} mm"
                overlays.append(Overlay(title, pixels[index], frame.points, points, maps[index]))
    gan.keep_if_best(float(np.mean(errors)), float(np.median(peaks)))
    return {
        "validation/error_mm": float(np.mean(errors)),
        "validation/overlays": overlay_figure(overlays, _SHOWN),
    }
