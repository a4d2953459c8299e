"""Small files that are easy to misread. Each one's README gives the answer that is pinned here."""

import numpy as np
import pytest
from scipy.spatial import KDTree

from cganmotion.fitting.files.inputs import read_boundary
from cganmotion.settings import BasisSettings
from data_tools.commands.flags import parse_flags
from data_tools.errors import InputError, Problems
from data_tools.geometry import Grid, Volume
from data_tools.io.point_lists import read_curves
from data_tools.io.tables import read_table
from data_tools.markups import read_markups
from data_tools.motion.sources import PatientSimulations, SourceSettings
from data_tools.settings import SweepGeometry
from data_tools.sweeps import read_placed_sweep, read_sweep, row_geometry
from data_tools.targets import read_targets
from data_tools.ultrasound.annotations import read_annotations
from data_tools.ultrasound.canvas import Canvas
from data_tools.ultrasound.conversion import convert_ultrasound
from data_tools.ultrasound.masks import read_sweep_mask
from data_tools.volumes import read_mask, read_volume
from landmark_net.detection.inputs import list_inputs

STEPPED = SweepGeometry(spacing_mm=0.5, frame_step_mm=2, patient_right_on="left")


def millilitres(path, labels=()):
    mask = read_mask(path, labels)
    return mask.array.sum() * mask.grid.spacing.prod() / 1000


def sweep_spacing(path):
    return read_sweep(path).spacing


def voxel(path, **given):
    return read_placed_sweep(path, SweepGeometry(**given)).grid.spacing


def first_landmark(table, labels=()):
    (row,) = read_table(table, ["image"])
    return read_annotations(row, read_sweep(row.path("image"), geometry=row_geometry(row)), labels)[
        0
    ][0]


def mean_shifts(folder):
    cube, problems = Grid.cube([0, 0, 0], 24, 5.0), Problems()
    settings = SourceSettings(mesh_units="m", mesh_frame="ras", vector_frame="ras")
    fields = dict(PatientSimulations(folder, cube, cube, settings).fields(problems))
    problems.raise_if_any()
    return sorted(field[..., 0].mean() for field in fields.values())


def heights(table):
    parts = [one.read(STEPPED) for one in list_inputs(table, STEPPED)]
    return [part.sweep.to_mm(np.zeros(2), 0)[2] for part in parts]


def targets(path):
    return sorted(read_targets(path)[0].points.round(1).tolist())


def cvat_dice(path):
    sweep = read_sweep(path.parent / "sweep", 0.5)
    found, true = read_sweep_mask(path, sweep, image=path.parent / "sweep"), sweep.frames > 100
    return (2 * (found & true).sum((1, 2)) / (found.sum((1, 2)) + true.sum((1, 2)))).round(1)


def steps(path):
    return parse_flags([BasisSettings], [f"--flagfile={path}"])[0].steps


@pytest.mark.parametrize(
    ("name", "read", "right"),
    [
        ("artemis_private_spacing/artemis.dcm", voxel, [0.3] * 3),
        ("cvat_frame_order/annotations.xml", cvat_dice, [1] * 12),
        ("dicom_copies/mr", lambda p: read_volume(p).grid.shape[2], 20),
        ("position_status/t.mrk.json", lambda p: len(read_markups(p).points), 2),
        ("rtstruct_holes/rt_xor.dcm", millilitres, 29.8),
        ("rtstruct_targets/one_slice.dcm", targets, [[-8, 5, 2.1]]),
        ("rtstruct_targets/two_foci.dcm", targets, [[-10, -8, -12], [10, -6, 12]]),
        ("rtstruct_targets/point.dcm", lambda p: targets(p)[-1], [10, -6, 12]),
        ("artemis_volume/volume.dcm", voxel, [0.4] * 3),
        ("dicom_slices_order/sweep", lambda p: read_sweep(p).frames.max((1, 2)), range(10, 70, 10)),
        ("dicom_slices_order/sweep", voxel, [0.4, 0.4, 2.5]),
        ("enhanced_mr/mr", lambda p: read_volume(p).grid.spacing, [0.4, 0.4, 2.5]),
        ("enhanced_us/volume.dcm", lambda p: voxel(p, device_axes="LPS"), [0.2, 0.2, 2.5]),
        ("excel_encodings/unicode.txt", lambda p: len(read_table(p, ["image"])), 1),
        (
            "excel_encodings/windows.csv",
            lambda p: read_table(p, ["image"])[0].text("note") == "côté",
            1,
        ),
        ("export_submeshes", mean_shifts, [0]),
        ("field_nrrd", mean_shifts, [2]),
        *((f"flag_files/{name}.flags", steps, 7) for name in ("bom", "cp1252", "utf16")),
        ("history_dropped", mean_shifts, [-3.44, 1.72]),
        ("jpeg_lossless/frame.dcm", lambda p: read_sweep(p).frames.shape, [1, 120, 160]),
        (
            "markups_default_frame/targets.mrk.json",
            lambda p: read_targets(p)[0].points,
            [[-1, -2, 3]],
        ),
        ("niftysim_comment", mean_shifts, [1.72]),
        ("niftysim_half_step", lambda p: len(mean_shifts(p)), 1),
        ("numbered_frames_table/frames.csv", heights, [0, 2, 4]),
        ("palette_mask/frames.csv", lambda p: first_landmark(p)[0], 80),
        ("plus_sequence/sweep.igs.mha", lambda p: voxel(p, device_axes="LPS"), [0.2, 0.2, 2.5]),
        ("region_overhang/frame.dcm", lambda p: read_sweep(p, 0.2).frames[0, :20].max() < 255, 1),
        ("seg_layers/gland.seg.nrrd", millilitres, 30.5),
        ("slicer_csv_targets/targets.csv", lambda p: read_targets(p)[0].points, [[-10, 5, 3]]),
        ("slicer_sequence/sweep.seq.nrrd", sweep_spacing, [0.3, 0.3]),
        ("soft_mask/gland.nii.gz", millilitres, 30.4),
        ("soft_mask/gland_probability.nii.gz", millilitres, 30.5),
        ("status_case/points.csv", lambda p: len(read_boundary(p, SweepGeometry())[0].points), 24),
        (
            "two_labels/frames.csv",
            lambda p: np.subtract(first_landmark(p, ["all"]), first_landmark(p, ["1"]))[1].round(
                -1
            ),
            40,
        ),
    ],
)
def test_it_gives_its_right_answer(outside_data, name, read, right):
    np.testing.assert_allclose(read(outside_data / "faults" / name), right, rtol=0.01, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "read", "cause"),
    [
        ("biplane/frame.dcm", lambda p: Canvas().draw(read_sweep(p), 0), "--plane"),
        ("burnt_in_secondary_capture/OT.csv", first_landmark, "text round it"),
        ("cvat_tracks_on_images/frames.csv", first_landmark, "CVAT for images"),
        (
            "mask_header_differs/frames.csv",
            first_landmark,
            "voxels of .* and the image .* voxels of",
        ),
        ("forms_disagree/mr.nii.gz", read_volume, "disagree"),
        ("forms_disagree/turned.nii.gz", read_volume, "disagree"),
        (
            "leading_zero_patients/frames.csv",
            lambda p: convert_ultrasound(p, "", Canvas()),
            "spelt",
        ),
        ("masks_beside_frames/sweep", lambda p: read_placed_sweep(p, STEPPED), "frame1_mask.png"),
        ("niftyreg_positions", mean_shifts, "positions"),
        ("nrrd_no_space/mr.nrrd", read_volume, "no 3D spacing and orientation"),
        ("step_ignored/sweep.nii.gz", lambda p: voxel(p, frame_step_mm=-2.5), "states a step"),
        ("two_labels/frames.csv", first_landmark, "labels 1, 2"),
        ("voxel_unit_field", mean_shifts, "voxel units"),
    ],
)
def test_it_is_refused_with_its_cause(outside_data, name, read, cause):
    with pytest.raises(InputError, match=cause):
        read(outside_data / "faults" / name)


def test_the_background_of_a_dicom_label_map_is_no_segment(outside_data):
    path = outside_data / "faults/seg_background/sparse-labelmap-noppv.dcm"
    assert "Background" not in read_targets(path, labels=["all"])[0].labels
    assert 0 < read_mask(path, "all").array.mean() < 0.5


def test_a_curve_is_the_one_that_slicer_draws(outside_data):
    folder = outside_data / "faults/slicer_curves"
    (ours,), _ = read_curves(folder / "uneven_spline.mrk.json")
    theirs = np.load(folder / "slicer_curve_ras.npy")
    assert KDTree(ours).query(theirs)[0].max() < 0.1
    (x, y, z), (u, v, _) = theirs.T, np.roll(theirs, -1, axis=0).T
    centroid = np.average([x + u, y + v], 1, x * v - u * y) / 3
    found = read_targets(folder / "uneven_spline.mrk.json")[0].points
    np.testing.assert_allclose(found, [[*centroid, z[0]]], atol=0.1)


def test_pluss_two_orientations_reach_the_detector_alike(outside_data):
    mf, mn = (
        read_sweep(outside_data / f"faults/plus_orientation/{n}.igs.mha", 0.338)
        for n in ("mf", "mn")
    )
    canvas, points = Canvas(size=128, spacing_mm=0.676), np.array([[30.0, 90]])
    np.testing.assert_allclose(canvas.draw(mf, 0), canvas.draw(mn, 0).astype(int), atol=1)
    np.testing.assert_allclose(
        canvas.to_pixels(mf, points), canvas.to_pixels(mn, points) * [1, -1] + [0, 255]
    )


def test_a_freehand_sweep_lies_on_pluss_own_reconstruction(outside_data):
    folder = outside_data / "formats/plus"
    given = SweepGeometry(image_to_probe=folder / "image_to_probe.txt", device_axes="LPS")
    sweep = read_placed_sweep(folder / "NwirePhantomFreehand.igs.mha", given)
    # Its header is read as LPS too.
    wires = read_volume(folder / "NwirePhantomFreehandReconstructed.mha")
    near = KDTree(Volume(wires.array >= 20, wires.grid).points_inside())
    bright = [
        np.argwhere(frame[62:550, 167:662] > 200)[:, ::-1] + [167.0, 62] for frame in sweep.frames
    ]
    points = np.concatenate([sweep.to_mm(one, frame) for frame, one in enumerate(bright)])
    assert len(points) > 1000 and near.query(points)[0].max() <= 1
    volume = sweep.volume()
    assert np.median(near.query(Volume(volume.array > 200, volume.grid).points_inside())[0]) < 1


def test_slicers_own_segmentations(outside_data):
    plain, layered = (
        outside_data / f"formats/slicer/Segmentation{kind}.seg.nrrd" for kind in ("", "Overlapping")
    )
    with pytest.raises(InputError, match="ribs = 1, cervical"):
        read_mask(plain)
    assert millilitres(plain, ["right lung"]) == millilitres(layered, ["Right Lung"]) > 1000
    assert 0 < millilitres(layered, ["overlapping sphere"]) != millilitres(layered, ["ribs"])
