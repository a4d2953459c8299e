"""The mark that follows phantom data into records, runs, reports and predictions."""

from pathlib import Path

NOTICE = "This model learnt from synthetic phantom data, not from patients."
_MARKER = "SYNTHETIC"


def mark_synthetic(folder: Path) -> None:
    (folder / _MARKER).write_text("The data in this folder are generated phantoms.\n")


def is_synthetic(folder: Path) -> bool:
    return (folder / _MARKER).is_file()
