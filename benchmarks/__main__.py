"""`make bench`: prints the table and writes benchmarks/out/results.json.

Arguments, such as `detection` or `cpu`, choose cases and sizes.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from cganmotion.gan.convolutions import needs_planar_gradients
from data_tools.io.files import write_json
from data_tools.reporting.tables import markdown_table

OUT = Path("benchmarks/out")
SIZES = ("cpu", "paper")
# The title, and the baseline's oneDNN settings, of which the fastest counts.
COMPARED = {
    "motion_step": ("cGAN training step", ("0", "1")),
    "landmark_step": ("Landmark training step", (None,)),
    "sampling": ("10,000 fields", ("0", "1")),
    "errors": ("Both errors, 10,000 x 512", (None,)),
    "detection": ("Detection, one frame", (None,)),
}
# Each of our layer classes, and the step in which it is timed against the stock layer.
LAYERS = {
    "PlanarConv3D": "motion_step",
    "PlanarConv3DTranspose": "motion_step",
    "ConcatConv3D": "motion_step",
    "RowBatchNormalization": "motion_step",
    "UpConv2D": "landmark_step",
    "TrimmedConv2D": "landmark_step",
}
ALONE = {
    "motion_input": "cGAN step fed from disk",
    "landmark_input": "Landmark step fed from disk",
    "frame_rate": "Pixels to points",
}


@functools.cache
def measure(case: str, size: str, side: str, onednn: str | None, folder: str) -> dict[str, Any]:
    """`onednn` of None leaves TensorFlow its own default."""
    environment = {k: v for k, v in os.environ.items() if k != "TF_ENABLE_ONEDNN_OPTS"}
    environment |= {"TF_ENABLE_ONEDNN_OPTS": onednn} if onednn else {}
    command = [sys.executable, "-m", "benchmarks.cases", case, size, side, folder]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def compare(case: str, size: str, folder: str) -> tuple[dict[str, Any], list[str]]:
    ours = measure(case, size, "ours", "1", folder)
    settings = COMPARED[case][1]
    if case == "motion_step" and needs_planar_gradients():
        settings = ("0",)  # With oneDNN, a stock step takes minutes on this CPU.
    baselines = {one: measure(case, size, "stock", one, folder) for one in settings}
    for baseline in baselines.values():
        np.testing.assert_allclose(ours["check"], baseline["check"], rtol=5e-3, atol=1e-4)
    stock = min(one["seconds"] for one in baselines.values())
    result = {"seconds": ours["seconds"], "baseline_seconds": stock}
    result |= {"speed_up": stock / ours["seconds"]}
    result["baselines"] = {f"onednn={key}": one["seconds"] for key, one in baselines.items()}
    note = f"{result['speed_up']:.2f}x"
    return result, [f"{1000 * ours['seconds']:,.1f}", f"{1000 * stock:,.1f}", note]


def alone(case: str, size: str, folder: str) -> tuple[dict[str, Any], list[str]]:
    result = measure(case, size, "ours", "1", folder)
    if "seconds" in result:
        seconds = result["seconds"]
        return result, [f"{1000 * seconds:,.1f}", "-", f"{1 / seconds:,.0f} frames/s"]
    return result, [f"{1000 * result['step_seconds']:,.1f}", "-", f"{result['extra']:+.1%} time"]


def layer(name: str, size: str, folder: str) -> tuple[dict[str, Any], list[str]]:
    ours, stock = (measure(LAYERS[name], size, side, "1", folder) for side in ("ours", name))
    np.testing.assert_allclose(ours["check"], stock["check"], rtol=5e-3, atol=1e-4)
    times = {"seconds": ours["seconds"], "baseline_seconds": stock["seconds"]}
    cells = [f"{1000 * seconds:,.1f}" for seconds in times.values()]
    return times, [*cells, f"{stock['seconds'] / ours['seconds']:.2f}x"]


def main() -> None:
    titles = {case: title for case, (title, _) in COMPARED.items()} | ALONE
    titles |= {name: f"A step with and without {name}" for name in LAYERS}
    if unknown := set(sys.argv[1:]) - {*titles, *SIZES}:
        sys.exit(f"{unknown.pop()}: is not one of {', '.join([*titles, *SIZES])}.")
    cases, sizes = (
        [one for one in all_ if one in sys.argv] or list(all_) for all_ in (titles, SIZES)
    )
    chosen = [(case, size) for case in cases for size in sizes]
    chosen = [(case, size) for case, size in chosen if case not in LAYERS or size == sizes[0]]
    results, rows = {}, []
    with tempfile.TemporaryDirectory() as folder:
        for case, size in tqdm(chosen, "Benchmarking", unit="case"):
            run = compare if case in COMPARED else layer if case in LAYERS else alone
            result, cells = run(case, size, folder)
            results[f"{case}/{size}"] = result
            rows.append([titles[case], size, *cells])
            tqdm.write(" | ".join(rows[-1]), sys.stderr)
    write_json(OUT / "results.json", {"cases": results})
    table = markdown_table(["Work", "Size", "Ours (ms)", "Baseline (ms)", "Result"], rows)
    (OUT / "results.md").write_text(f"{table}\n")
    print(table)


if __name__ == "__main__":
    main()
