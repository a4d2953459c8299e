"""`make bench`: prints the table and writes benchmarks/out/results.json.

Arguments, such as `detection` or `cpu`, choose cases and sizes.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from data_tools.files import write_json
from data_tools.reports import markdown_table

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
ALONE = {
    "motion_input": "cGAN step fed from disk",
    "landmark_input": "Landmark step fed from disk",
    "frame_rate": "Pixels to points",
}


def measure(case: str, size: str, side: str, onednn: str | None, folder: str) -> dict[str, Any]:
    """`onednn` of None leaves TensorFlow its own default."""
    environment = {k: v for k, v in os.environ.items() if k != "TF_ENABLE_ONEDNN_OPTS"}
    environment |= {"TF_ENABLE_ONEDNN_OPTS": onednn} if onednn else {}
    command = [sys.executable, "-m", "benchmarks.cases", case, size, side, folder]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def compare(case: str, size: str, folder: str, rate: float) -> tuple[dict[str, Any], list[str]]:
    ours = measure(case, size, "ours", "1", folder)
    baselines = {one: measure(case, size, "stock", one, folder) for one in COMPARED[case][1]}
    for baseline in baselines.values():
        np.testing.assert_allclose(ours["check"], baseline["check"], rtol=5e-3, atol=1e-4)
    stock = min(one["seconds"] for one in baselines.values())
    result = {"seconds": ours["seconds"], "baseline_seconds": stock}
    result |= {"speed_up": stock / ours["seconds"]}
    result["baselines"] = {f"onednn={key}": one["seconds"] for key, one in baselines.items()}
    note = f"{result['speed_up']:.2f}x"
    if "flops" in ours:
        result["share_of_matrix_rate"] = ours["flops"] / ours["seconds"] / rate
        note += f"; {result['share_of_matrix_rate']:.0%} of the matrix rate"
    return result, [f"{1000 * ours['seconds']:,.1f}", f"{1000 * stock:,.1f}", note]


def alone(case: str, size: str, folder: str) -> tuple[dict[str, Any], list[str]]:
    result = measure(case, size, "ours", "1", folder)
    if "seconds" in result:
        seconds = result["seconds"]
        return result, [f"{1000 * seconds:,.1f}", "-", f"{1 / seconds:,.0f} frames/s"]
    return result, ["-", "-", "{blocked:.1%} waiting; {extra:+.1%} time".format(**result)]


def main() -> None:
    titles = {case: title for case, (title, _) in COMPARED.items()} | ALONE
    if unknown := set(sys.argv[1:]) - {*titles, *SIZES}:
        sys.exit(f"{unknown.pop()}: is not one of {', '.join([*titles, *SIZES])}.")
    cases, sizes = ([one for one in all_ if one in sys.argv] or all_ for all_ in (titles, SIZES))
    chosen = [(case, size) for case in cases for size in sizes]
    results, rows = {}, []
    with tempfile.TemporaryDirectory() as folder:
        product = measure("matrix_product", "cpu", "ours", "1", folder)
        rate = product["flops"] / product["seconds"]
        for case, size in tqdm(chosen, "Benchmarking", unit="case"):
            result, cells = (
                compare(case, size, folder, rate) if case in COMPARED else alone(case, size, folder)
            )
            results[f"{case}/{size}"] = result
            rows.append([titles[case], size, *cells])
            tqdm.write(" | ".join(rows[-1]), sys.stderr)
    write_json(OUT / "results.json", {"matrix_gflops": rate / 1e9, "cases": results})
    table = markdown_table(["Work", "Size", "Ours (ms)", "Baseline (ms)", "Result"], rows)
    (OUT / "results.md").write_text(f"{table}\n")
    print(f"{table}\n\nThe matrix product reaches {rate / 1e9:.0f} GFLOP/s.")


if __name__ == "__main__":
    main()
