from dataclasses import dataclass
from pathlib import Path

from data_tools.commands.flags import command
from data_tools.settings import Settings, required, shipped_setting
from data_tools.training.startup import import_tensorflow_quietly


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    ckpt: Path = shipped_setting("train_cgan or train_basis")
    output: Path = required("Folder for saved_model/, model.onnx and model.json.")


@command
def main(options: Options) -> None:
    """Writes a motion model, with its noise as an input, as SavedModel and ONNX.

    export_motion --ckpt=runs/prostate --output=sampler
    """
    import_tensorflow_quietly()
    from cganmotion.export import export_motion
    from cganmotion.loading import load_model

    export_motion(load_model(options.ckpt), options.output)
    print(f"Wrote {options.output}.")
