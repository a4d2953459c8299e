"""Reads NiftySim's models and results, in the units and frame in which they were written."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element

import meshio
import numpy as np
from defusedxml import ElementTree
from scipy.spatial.transform import Rotation

from data_tools.errors import InputError, check_bytes, reading
from data_tools.io.text import read_text
from data_tools.motion.mesh import Mesh

_CORNERS = {"T4": 4, "T4ANP": 4, "H8": 8}
_CELL_TYPES = {4: "tetra", 8: "hexahedron"}


class FailedSimulation(InputError):
    """The files are sound, but the simulation that wrote them did not succeed."""


@dataclass(frozen=True)
class Model:
    path: Path
    mesh: Mesh
    steps: int
    save_every: int
    has_submodels: bool


def read_model(path: Path) -> Model:
    with reading(path, "a NiftySim model"):
        root = parse_xml(path)
        submodels = root.findall("SubModel")
        parts = [_read_mesh(part, path) for part in submodels or [root]]
        starts = np.cumsum([0] + [len(part.nodes) for part in parts])
        mesh = Mesh(
            np.concatenate([part.nodes for part in parts]),
            np.concatenate([part.elements + starts[i] for i, part in enumerate(parts)]),
        )
        total, step = (
            numbers(_child(root, f"SystemParams/{name}", path)).item()
            for name in ("TotalTime", "TimeStep")
        )
        save_every = int(_child(root, "Output[@Freq]", path).attrib["Freq"])
        if save_every < 1:
            raise InputError(f"{path}: its Output Freq must be at least 1.")
        steps = math.floor(total / step + 0.5 + 1e-9)  # NiftySim rounds a half up.
        return Model(path, mesh, steps, save_every, bool(submodels))


def read_displacements(path: Path, model: Model) -> np.ndarray:
    """The last frame of a `U.txt`, as (nodes, 3)."""
    frames = model.steps // model.save_every
    if model.steps % model.save_every or not frames:
        cause = (
            f"the last saved frame is step {frames * model.save_every:,} of {model.steps:,}"
            if frames
            else f"no frame was saved: Freq is {model.save_every:,}, with {model.steps:,} steps"
        )
        raise FailedSimulation(
            f"{path}: {cause}. Rerun it with an Output Freq in {model.path.name} that divides "
            "the number of steps."
        )
    with reading(path, "a NiftySim displacement history"):
        text = read_text(path, "a NiftySim displacement history")
        if not text.strip() or not text[-1].isspace():
            raise InputError(f"{path}: is empty or ends in mid-line, so it was truncated.")
        history = np.loadtxt(text.splitlines(), ndmin=2)
    nodes = len(model.mesh.nodes)
    if len(history) != 3 * nodes:
        advice = (
            "NiftySim merged nodes of the submodels: rerun it with -export-mesh and convert that."
            if model.has_submodels and len(history) < 3 * nodes
            else "It is truncated, or belongs to another mesh."
        )
        raise InputError(
            f"{path}: has {len(history):,} rows, but the {nodes:,} nodes of {model.path.name} "
            f"need {3 * nodes:,}. {advice}"
        )
    if history.shape[1] != frames:
        raise InputError(
            f"{path}: has {history.shape[1]} frames, but {model.path.name} saves {frames}. "
            "Give each simulation the model that it was run from."
        )
    return _successful(path, history[:, -1].reshape(nodes, 3), model.mesh)


def read_exported(path: Path) -> tuple[Mesh, np.ndarray] | None:
    """The mesh and displacements written by `-export-mesh`; None for a mesh without results."""
    with reading(path, "a VTK mesh"):
        grid = _read_mesh_file(path, "VTKMesh")
        if "displacements" not in grid.point_data:
            return None
        mesh = _solid(grid, 8 if "hexahedron" in grid.cells_dict else 4, path)
        displacements = np.array(grid.point_data["displacements"], float).reshape(mesh.nodes.shape)
    return mesh, _successful(path, displacements, mesh)


def parse_xml(path: Path) -> Element:
    # NiftySim allows `--` in a comment, and XML does not.
    text = re.sub(r"(?s)<!--.*?(-->|\Z)", " ", read_text(path, "a NiftySim model"))
    return ElementTree.fromstring(text.strip())


def numbers(element: Element, kind: type = float) -> np.ndarray:
    """The numbers inside an element, before or after its children."""
    pieces = [element.text, *(child.tail for child in element)]
    return np.array(" ".join(piece or "" for piece in pieces).split(), kind)


def _successful(path: Path, displacements: np.ndarray, mesh: Mesh) -> np.ndarray:
    if not np.isfinite(displacements).all():
        cause = "holds NaN or infinite values"
    elif not displacements.any():
        cause = "is all zero"
    elif np.abs(displacements).max() > 2 * np.ptp(mesh.nodes, axis=0).max():
        cause = "moves nodes further than twice the size of the mesh"
    else:
        return displacements
    raise FailedSimulation(
        f"{path}: the last frame {cause}, which NiftySim writes when a run diverges. "
        "Rerun it with a smaller TimeStep, or pass --skip_failed."
    )


def _child(parent: Element, name: str, path: Path) -> Element:
    child = parent.find(name)
    if child is None:
        raise InputError(f"{path}: has no {name} element.")
    return child


def _corners(element: Element, path: Path) -> int:
    kind = element.get("Type", "")
    if kind not in _CORNERS:
        raise InputError(f"{path}: element type {kind!r} is not one of {', '.join(_CORNERS)}.")
    return _CORNERS[kind]


def _read_mesh(part: Element, path: Path) -> Mesh:
    for source in part:
        if source.tag in ("MSHMesh", "VTKMesh"):
            name = "".join(piece or "" for piece in [source.text, *(c.tail for c in source)])
            file = path.parent / name.strip().replace("\\", "/")
            with reading(file, "a mesh"):
                mesh = _solid(_read_mesh_file(file, source.tag), _corners(source, path), file)
            return Mesh(_transformed(mesh.nodes, source), mesh.elements)
    nodes, elements = _child(part, "Nodes", path), _child(part, "Elements", path)
    mesh = Mesh(
        numbers(nodes).reshape(-1, 3), numbers(elements, int).reshape(-1, _corners(elements, path))
    )
    for tag, key, count in ((nodes, "NumNodes", mesh.nodes), (elements, "NumEls", mesh.elements)):
        if int(tag.get(key, len(count))) != len(count):
            raise InputError(f"{path}: {key} is {tag.get(key)}, but it lists {len(count):,}.")
    return mesh


def _read_mesh_file(path: Path, tag: str) -> meshio.Mesh:
    check_bytes(path)
    # `meshio.read` exits the process on a bad file; the formats' own readers raise.
    vtk = meshio.vtu if path.suffix.lower() == ".vtu" else meshio.vtk
    return (meshio.gmsh if tag == "MSHMesh" else vtk).read(str(path))


def _solid(grid: meshio.Mesh, corners: int, path: Path) -> Mesh:
    if _CELL_TYPES[corners] not in grid.cells_dict:
        raise InputError(f"{path}: has no {_CELL_TYPES[corners]} cells.")
    return Mesh(np.array(grid.points, float), np.array(grid.cells_dict[_CELL_TYPES[corners]], int))


def _transformed(nodes: np.ndarray, source: Element) -> np.ndarray:
    """NiftySim rotates, then scales, then translates, whatever the order in the file."""
    if (rotation := source.find("Rotation")) is not None:
        centre, degrees = numbers(rotation).reshape(2, 3)
        nodes = Rotation.from_euler("XYZ", degrees, degrees=True).apply(nodes - centre) + centre
    if (scale := source.find("ScaleFactor")) is not None:
        nodes = nodes * numbers(scale).item()
    if (translation := source.find("Translation")) is not None:
        nodes = nodes + numbers(translation).reshape(3)
    return nodes
