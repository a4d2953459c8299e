"""A static problem as a NiftySim model, in metres, and back."""

import json
import math
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from data_tools.errors import InputError, reading
from data_tools.io.files import atomic_file
from data_tools.motion.mesh import Mesh
from data_tools.motion.niftysim import numbers, parse_xml, read_model
from data_tools.simulation.statics import Problem

# NiftySim reaches the static state by damped explicit steps. Density does not change that state,
# so it is set to give every tissue one slow wave speed, and with it a long stable step.
_WAVE_SPEED_M_S = 4.75
_COURANT = 0.3
_SETTLING_S = 0.3


def write_model(path: Path, problem: Problem, parameters: dict[str, Any]) -> None:
    nodes, elements = problem.mesh.nodes / 1000, problem.mesh.elements
    root = Element("Model")
    root.append(ElementTree.Comment(json.dumps(parameters)))
    SubElement(root, "Nodes", DOF="3", NumNodes=str(len(nodes))).text = _rows(nodes)
    SubElement(root, "Elements", NumEls=str(len(elements)), Type="H8").text = _rows(elements)
    moduli = np.column_stack([problem.shear_pa, problem.bulk_pa])
    for shear, bulk in np.unique(moduli, axis=0):
        members = np.flatnonzero((moduli == (shear, bulk)).all(axis=1))
        tissue = SubElement(root, "ElementSet", Size=str(len(members)))
        material = SubElement(tissue, "Material", Type="NH")
        SubElement(material, "ElasticParams", NumParams="2").text = _row([shear, bulk])
        SubElement(material, "Density").text = _row([(bulk + 4 * shear / 3) / _WAVE_SPEED_M_S**2])
        material.tail = _row(members)
    for axis, values in enumerate(problem.prescribed.T / 1000):
        for kind, held in (("Fix", values == 0), ("Disp", np.abs(values) > 0)):
            if held.any():
                count = str(held.sum())
                constraint = SubElement(
                    root, "Constraint", DOF=str(axis), NumNodes=count, Type=kind
                )
                SubElement(constraint, "Nodes").text = _row(np.flatnonzero(held))
                if kind == "Disp":
                    constraint.set("LoadShape", "POLY345")
                    SubElement(constraint, "Magnitudes", Type="DIFFORM").text = _row(values[held])
    edges = nodes[elements[:, [1, 2, 3, 0, 4]]] - nodes[elements[:, [0, 1, 2, 3, 0]]]
    step = float(f"{_COURANT * np.linalg.norm(edges, axis=-1).min() / _WAVE_SPEED_M_S:.1e}")
    steps = math.ceil(_SETTLING_S / step)
    SubElement(SubElement(root, "Output", Freq=str(steps)), "Variable").text = "U"
    system = SubElement(root, "SystemParams")
    timing = {"TimeStep": step, "TotalTime": steps * step, "DampingCoeff": 90}
    for name, value in {**timing, "HGKappa": 0.075, "Density": 1000}.items():
        SubElement(system, name).text = _row([value])
    ElementTree.indent(root, space="")
    with atomic_file(path) as partial:
        ElementTree.ElementTree(root).write(partial, encoding="utf-8", xml_declaration=True)


def write_displacements(path: Path, displacements_mm: np.ndarray) -> None:
    with atomic_file(path) as partial:
        partial.write_text(
            "".join(f"{value:.6g} \n" for value in displacements_mm.ravel() / 1000), "ascii"
        )


def read_parameters(path: Path) -> dict[str, Any]:
    with reading(path, "a model from simulate_motion"):
        return json.loads(re.findall("<!--(.*?)-->", path.read_text("utf-8"))[0])


def read_problem(path: Path) -> Problem:
    """A model in metres of neo-Hookean hexahedra, with Fix and Disp constraints on listed nodes."""
    mesh = read_model(path).mesh
    moduli, prescribed = np.zeros((len(mesh.elements), 2)), np.full(mesh.nodes.shape, np.nan)
    with reading(path, "a static neo-Hookean problem"):
        root = parse_xml(path)
        for tissue in root.findall("ElementSet"):
            members = slice(None) if tissue.get("Size") == "all" else numbers(tissue, int)
            moduli[members] = numbers(tissue.findall("Material[@Type='NH']/ElasticParams")[0])
        for constraint in root.findall("Constraint"):
            if constraint.get("Type") not in ("Fix", "Disp"):
                raise InputError(f"{path}: only Fix and Disp constraints can be solved.")
            magnitudes = constraint.find("Magnitudes")
            held = numbers(constraint.findall("Nodes")[0], int), int(constraint.attrib["DOF"])
            prescribed[held] = 0 if magnitudes is None else 1000 * numbers(magnitudes)
    if mesh.elements.shape[1] != 8 or not moduli.all():
        raise InputError(f"{path}: needs H8 elements, each with a material.")
    return Problem(Mesh(1000 * mesh.nodes, mesh.elements), moduli[:, 0], moduli[:, 1], prescribed)


def _row(values: Any) -> str:
    return " ".join(f"{value:.9g}" for value in np.asarray(values).tolist())


def _rows(table: np.ndarray) -> str:
    return "\n" + "\n".join(" ".join(f"{v:.9g}" for v in row) for row in table.tolist()) + "\n"
