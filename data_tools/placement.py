"""Each frame's place in the patient, from what its file states and what the flags add."""

from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec
from nibabel.orientations import aff2axcodes

from data_tools.errors import InputError
from data_tools.geometry import Grid, axis_directions
from data_tools.io.frames import Frames, regular_affine
from data_tools.io.text import read_matrix
from data_tools.settings import SweepGeometry

_PARALLEL = {"--frame_step_mm", "--patient_right_on"}
_FANNED = {"--frame_step_deg", "--first_frame_deg", "--probe_axis"}


def what_is_missing(path: Path, stored: Frames) -> InputError:
    if stored.uncalibrated:
        return InputError(
            f"{path}: tracks the probe, but does not say where the image lies on it. "
            "Pass --image_to_probe and --device_axes."
        )
    if stored.poses is not None:
        return InputError(
            f"{path}: is placed along a tracker's or scanner's axes, which are not anatomical. "
            "Say where they point in the patient with --device_axes, such as LPS."
        )
    return InputError(
        f"{path}: has no position in space. For parallel frames pass --frame_step_mm, and "
        "--patient_right_on=left or right for the side of the screen; a wrong side mirrors every "
        "target. For a fan pass --frame_step_deg, --first_frame_deg and --probe_axis."
    )


def poses_in_patient(
    path: Path, stored: Frames, spacing: np.ndarray, geometry: SweepGeometry, first: int
) -> np.ndarray | None:
    """(frames, 4, 4) to RAS mm; None if nothing places them. Frames count from `first`."""
    given = set(geometry.placing_flags) - {"--image_to_probe"}
    numbers = first + np.arange(len(stored.pixels))
    if stored.poses is not None and (stored.anatomical or geometry.device_axes):
        if spare := given - _PARALLEL - (set() if stored.anatomical else {"--device_axes"}):
            raise InputError(f"{path}: states its own position, so leave out {min(spare)}.")
        return _to_patient(geometry.device_axes) @ stored.poses
    if not given:
        return None
    if given == _FANNED and stored.poses is None and not stored.uncalibrated:
        return _fanned(numbers, stored.pixels.shape[:0:-1], spacing, geometry)
    if given != _PARALLEL or stored.uncalibrated or not geometry.frame_step_mm:
        raise what_is_missing(path, stored)
    if stored.poses is not None and len(numbers) > 1:
        if (affine := regular_affine(stored.poses)) is None:
            raise what_is_missing(path, stored)
        _check_step(path, float(np.linalg.norm(affine[:, 2])), abs(geometry.frame_step_mm))
    upright = np.eye(2) if stored.upright is None else stored.upright
    if not upright[1, 1]:
        raise InputError(f"{path}: its rows run along the beam, so it is no stack of axial slices.")
    signs = [1 if geometry.patient_right_on == "right" else -1, -upright[1, 1]]
    poses = np.tile(np.diag([*signs * spacing, geometry.frame_step_mm, 1]), (len(numbers), 1, 1))
    poses[:, 2, 3] = numbers * geometry.frame_step_mm
    return poses


def check_agrees(path: Path, grid: Grid | None, pose: np.ndarray, geometry: SweepGeometry) -> None:
    """For a sweep that its file has placed. `pose` is that of any one frame."""
    if geometry.frame_step_mm is not None:
        if grid is None or grid.shape[2] == 1:
            raise InputError(f"{path}: states each frame's position, so leave out --frame_step_mm.")
        _check_step(path, np.copysign(grid.spacing[2], grid.affine[2, 2]), geometry.frame_step_mm)
    columns_run_to = aff2axcodes(pose)[0]
    if geometry.patient_right_on and columns_run_to != geometry.patient_right_on[0].upper():
        raise InputError(
            f"{path}: states that its columns run to {columns_run_to}, against "
            "--patient_right_on. Leave the flag out, or correct the file."
        )


def _check_step(path: Path, stated: float, given: float) -> None:
    if not np.isclose(given, stated, 0.01):
        raise InputError(
            f"{path}: states a step of {stated:.4g} mm, but --frame_step_mm is {given:g}. "
            "Leave the flag out, or correct the file."
        )


def _to_patient(axes: str | None) -> np.ndarray:
    if axes is None:
        return np.eye(4)
    matrix = read_matrix(Path(axes)) if Path(axes).is_file() else None
    if matrix is None:
        matrix = from_matvec(axis_directions(axes, "--device_axes"))
    rotation = matrix[:3, :3]
    if not np.allclose(rotation @ rotation.T, np.eye(3), atol=0.01) or np.linalg.det(rotation) < 0:
        raise InputError(
            f"--device_axes={axes}: would mirror or stretch the patient. A device's axes are "
            "right-handed, like RAS and LPS."
        )
    return matrix


def _fanned(
    numbers: np.ndarray, size: tuple[int, ...], spacing: np.ndarray, geometry: SweepGeometry
) -> np.ndarray:
    """The probe's axis is the S axis, with the handle's pixel at the origin."""
    assert geometry.first_frame_deg is not None and geometry.frame_step_deg is not None
    handle, tip = np.reshape(np.array(geometry.probe_axis, float), (2, 2)) * spacing
    if (handle == tip).all() or not geometry.frame_step_deg:
        raise InputError("--probe_axis needs two different pixels, and --frame_step_deg an angle.")
    along = (tip - handle) / np.linalg.norm(tip - handle)
    outward = np.array([along[1], -along[0]])
    # An end-fire probe's axis runs up the middle of its frames, so there the right half counts.
    upright = abs(along[1]) > abs(along[0])
    side = outward[0] if upright else outward @ ((np.array(size) - 1) / 2 * spacing - handle)
    outward *= -1 if side < 0 else 1
    poses = []
    for angle in np.radians(geometry.first_frame_deg + numbers * geometry.frame_step_deg):
        in_plane = np.outer([np.sin(angle), np.cos(angle), 0], outward) + np.outer([0, 0, 1], along)
        axes = np.column_stack([in_plane * spacing, np.cross(*in_plane.T)])
        poses.append(from_matvec(axes, -in_plane @ handle))
    return np.array(poses)
