"""The baseline for our statics, and an independent answer: Newton's method in FElupe."""

import felupe
import numpy as np

from data_tools.simulation.statics import Problem


def newton(problem: Problem) -> np.ndarray:
    mesh = felupe.Mesh(problem.mesh.nodes, problem.mesh.elements, "hexahedron")
    field = felupe.FieldContainer([felupe.Field(felupe.RegionHexahedron(mesh), dim=3)])
    material = felupe.NeoHooke(mu=problem.shear_pa[None], bulk=problem.bulk_pa[None])
    material.chunksize = None  # Chunks would not split the moduli of the elements.
    values = problem.prescribed.ravel()
    held, free = np.flatnonzero(~np.isnan(values)), np.flatnonzero(np.isnan(values))
    solid = felupe.SolidBody(material, field)
    felupe.newtonraphson(
        items=[solid], dof0=held, dof1=free, ext0=values[held], tol=1e-3, verbose=False
    )
    return np.array(field[0].values)
