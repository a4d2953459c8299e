"""Runs in Slicer's own environment: `python in_slicer.py write|read|again FOLDER`."""

import json
import sys
from pathlib import Path

import numpy as np
import slicer
import vtk
from vtk.util.numpy_support import vtk_to_numpy

scene = slicer.vtkMRMLScene()


def stored(kind, storage, path):
    node, store = (
        scene.AddNode(getattr(slicer, f"vtkMRML{name}Node")()) for name in (kind, storage)
    )
    store.SetFileName(str(path))
    return node, store


def load(kind, storage, path):
    node, store = stored(kind, storage, path)
    assert store.ReadData(node), path
    return node


def save_markups(kind, points, storage, path):
    node, store = stored(kind, storage, path)
    for point in points:
        node.AddControlPoint(point)
    assert store.WriteData(node), path
    return node


def write(folder):
    """Saves `mask.nii.gz` and the points in `points.json` as a user of Slicer would."""
    points = json.loads((folder / "points.json").read_text())
    curve = save_markups("MarkupsClosedCurve", points, "MarkupsJsonStorage", folder / "c.mrk.json")
    np.save(folder / "curve.npy", vtk_to_numpy(curve.GetCurvePointsWorld().GetData()))
    save_markups("MarkupsFiducial", points, "MarkupsJsonStorage", folder / "p.mrk.json")
    save_markups("MarkupsFiducial", points, "MarkupsFiducialStorage", folder / "p.fcsv")
    labels = load("LabelMapVolume", "VolumeArchetypeStorage", folder / "mask.nii.gz")
    node, store = stored("Segmentation", "SegmentationStorage", folder / "cropped.seg.nrrd")
    logic = slicer.vtkSlicerSegmentationsModuleLogic
    assert logic.ImportLabelmapToSegmentationNode(labels, node)
    node.GetSegmentation().GetNthSegment(0).SetName("Prostate")
    store.CropToMinimumExtentOn()
    assert store.WriteData(node)


def read(folder):
    """Writes down where Slicer puts the output of a fit."""
    moved = load("MarkupsFiducial", "MarkupsJsonStorage", folder / "fit/targets.mrk.json")
    before = load("MarkupsFiducial", "MarkupsJsonStorage", folder / "targets.mrk.json")
    transform = load("Transform", "TransformStorage", folder / "fit/ultrasound_to_mr.h5")
    before.SetAndObserveTransformNodeID(transform.GetID())
    gland = load(
        "ScalarVolume", "VolumeArchetypeStorage", folder / "fit/gland_in_ultrasound.nii.gz"
    )
    to_ras = slicer.util.arrayFromVTKMatrix(matrix_of(gland))
    centre = np.argwhere(slicer.util.arrayFromVolume(gland).T).mean(axis=0)
    places = {"gland": (to_ras @ [*centre, 1])[:3].tolist()}
    for name, node in {"targets": moved, "transformed": before}.items():
        count = node.GetNumberOfControlPoints()
        places[name] = [list(node.GetNthControlPointPositionWorld(n)) for n in range(count)]
    (folder / "places.json").write_text(json.dumps(places))


def again(folder):
    """Opens `detected.mrk.json`, and saves it in both of Slicer's formats."""
    node = load("MarkupsFiducial", "MarkupsJsonStorage", folder / "detected.mrk.json")
    for storage, name in (("Json", "again.mrk.json"), ("Fiducial", "again.fcsv")):
        assert stored("MarkupsFiducial", f"Markups{storage}Storage", folder / name)[1].WriteData(
            node
        )


def matrix_of(volume):
    matrix = vtk.vtkMatrix4x4()
    volume.GetIJKToRASMatrix(matrix)
    return matrix


if __name__ == "__main__":
    {"write": write, "read": read, "again": again}[sys.argv[1]](Path(sys.argv[2]))
