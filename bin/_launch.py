"""Runs a command from a checkout, in the environment that `make` built unless another is active."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def launch(module: str) -> None:
    environment = ROOT / ".venv"
    python = environment / "bin" / "python"
    if importlib.util.find_spec("tensorflow") is None or sys.prefix == sys.base_prefix:
        if python.exists() and Path(sys.prefix).resolve() != environment.resolve():
            os.execv(python, [str(python), *sys.argv])
        if importlib.util.find_spec("tensorflow") is None:
            sys.exit("The dependencies are not installed. Run `make install` first.")
    sys.path.insert(0, str(ROOT))
    sys.exit(importlib.import_module(module).main())
