from dataclasses import dataclass
from pathlib import Path

from data_tools.commands.flags import command
from data_tools.pairs.layouts import LayoutSettings
from data_tools.settings import Settings, required, setting


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    input: Path = required("A folder in the layout of DeepReg or of the muRegPro challenge.")
    output: Path = required("Folder for the placed files, pairs.csv and ultrasound.csv.")
    patients: Path | None = setting(
        None, "A CSV of pair,patient; unset, pairs that share an MR gland share a patient."
    )


@command
def main(options: Options, settings: LayoutSettings) -> None:
    """Turns paired MR and ultrasound with stacked labels into a table for eval_fit.

    convert_pairs --input=mrus --output=pairs --axes=PLS
    """
    from data_tools.pairs.conversion import convert_pairs

    rows = convert_pairs(options.input, options.output, settings, options.patients)
    patients = len({row["patient"] for row in rows})
    print(f"Wrote {len(rows)} pairs of {patients} patients to {options.output / 'pairs.csv'}.")
    print(f"Check the axes in {options.output / 'preview'}. Left and right cannot be seen there.")
