"""`make bench`: prints two tables, and writes them and their figures to benchmarks/out.

Arguments, such as `detection`, `commands` or `cpu`, choose cases and sizes.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from benchmarks import commands
from data_tools.io.files import write_json
from data_tools.reporting.tables import markdown_table
from data_tools.training.startup import has_avx512

OUT = Path("benchmarks/out")
SIZES = ("cpu", "paper")
_ROUNDS = 5


@dataclass(frozen=True)
class Comparison:
    title: str
    case: str
    baselines: tuple[tuple[str, str], ...]  # A side and its oneDNN setting. The fastest counts.
    sizes: tuple[str, ...] = SIZES


def _without(trick: str, case: str, size: str) -> Comparison:
    return Comparison(f"{case}, with and without {trick}", case, ((trick, "1"),), (size,))


_PYTORCH = (("pytorch", "1"),)
_STOCK = (("stock", "0"), ("stock", "1"))
# Without AVX-512, oneDNN takes minutes over a stock 3D step, or over one large frame.
_STOCK_IN_TIME = _STOCK if has_avx512() else _STOCK[:1]
# Each trick, and the case in which it gains most.
_TRICKS = {
    "planar_gradients": ("motion_step", "cpu"),
    "convolve_apart": ("sampling", "paper"),
    "upsampling": ("landmark_step", "cpu"),
    "winograd": ("landmark_step", "paper"),
    "normalization": ("landmark_step", "paper"),
}
COMPARISONS = {
    "motion_pytorch": Comparison("cGAN step, against PyTorch", "motion_step", _PYTORCH, SIZES[1:]),
    "landmark_pytorch": Comparison(
        "Landmark step, against PyTorch", "landmark_step", _PYTORCH, SIZES[1:]
    ),
    "motion_step": Comparison("cGAN training step", "motion_step", _STOCK_IN_TIME),
    "landmark_step": Comparison("Landmark training step", "landmark_step", _STOCK),
    "sampling": Comparison("512 fields", "sampling", _STOCK),
    "errors": Comparison("Both errors, 10,000 x 512", "errors", _STOCK[1:], SIZES[:1]),
    "detection": Comparison("Detection, against Keras", "detection", _STOCK_IN_TIME),
    "onnx": Comparison("Detection, against stock layers in ONNX", "detection", (("onnx", "1"),)),
    "frame_rate": Comparison("Pixels to points", "frame_rate", ()),
    "solve": Comparison("One solve, against FElupe", "solve", _STOCK[1:], SIZES[:1]),
    "motion_batch": Comparison("The host's time for a motion batch", "motion_batch", (), SIZES[1:]),
    "landmark_batch": Comparison(
        "The host's time for a batch of frames", "landmark_batch", (), SIZES[1:]
    ),
    **{trick: _without(trick, *where) for trick, where in _TRICKS.items()},
}


class Worker:
    """A process of `benchmarks.cases` or `benchmarks.pytorch`."""

    def __init__(self, stack: ExitStack, onednn: str, *arguments: str) -> None:
        module = "pytorch" if "pytorch" in arguments else "cases"
        self.log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        process = subprocess.Popen(
            [sys.executable, "-m", f"benchmarks.{module}", *arguments],
            env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": onednn},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
        )
        self.process = stack.enter_context(process)
        self.check = json.loads(self._line())

    def seconds(self) -> float:
        print(file=self.process.stdin, flush=True)
        return float(self._line())

    def _line(self) -> str:
        if not (line := self.process.stdout and self.process.stdout.readline()):
            self.log.seek(0)
            sys.exit(f"{self.process.args!r} failed:\n{self.log.read()[-3000:]}")
        return line


def compare(comparison: Comparison, size: str, folder: str) -> dict[str, float]:
    """The sides take turns, so that drift in the machine's speed hits them alike."""
    with ExitStack() as stack:
        workers = [
            Worker(stack, onednn, comparison.case, size, side, folder)
            for side, onednn in (("ours", "1"), *comparison.baselines)
        ]
        for worker in workers[1:]:
            np.testing.assert_allclose(workers[0].check, worker.check, rtol=5e-3, atol=1e-4)
        rounds = [[worker.seconds() for worker in workers] for _ in range(_ROUNDS)]
    ours, *baselines = np.median(rounds, axis=0)
    return {"seconds": ours} | ({"baseline_seconds": min(baselines)} if baselines else {})


def cells(seconds: float, baseline_seconds: float | None = None) -> list[str]:
    if baseline_seconds is None:
        return [f"{1000 * seconds:,.1f}", "-", f"{1 / seconds:,.1f} a second"]
    both = [f"{1000 * one:,.1f}" for one in (seconds, baseline_seconds)]
    return [*both, f"{baseline_seconds / seconds:.2f}x"]


def main() -> None:
    names = [*COMPARISONS, "commands"]
    if unknown := set(sys.argv[1:]) - {*names, *SIZES}:
        sys.exit(f"{unknown.pop()}: is not one of {', '.join([*names, *SIZES])}.")
    cases, sizes = ([one for one in all_ if one in sys.argv] or all_ for all_ in (names, SIZES))
    chosen = [(name, size) for name in cases if name in COMPARISONS for size in sizes]
    chosen = [(name, size) for name, size in chosen if size in COMPARISONS[name].sizes]
    results, rows = {}, []
    with tempfile.TemporaryDirectory() as folder:
        for name, size in tqdm(chosen, "Benchmarking", unit="case"):
            results[f"{name}/{size}"] = result = compare(COMPARISONS[name], size, folder)
            rows.append([COMPARISONS[name].title, size, *cells(**result)])
            tqdm.write(" | ".join(rows[-1]), sys.stderr)
        whole = commands.measure_all(Path(folder) / "commands") if "commands" in cases else {}
    write_json(OUT / "results.json", {"cases": results, "commands": whole})
    header = ["Work", "Size", "Ours (ms)", "Baseline (ms)", "Result"]
    tables = [markdown_table(header, rows) if rows else "", commands.table(whole) if whole else ""]
    text = "\n\n".join(filter(None, tables))
    (OUT / "results.md").write_text(f"{text}\n")
    print(text)


if __name__ == "__main__":
    main()
