from dataclasses import dataclass
from pathlib import Path

from cganmotion.commands.known_cases import KnownCases
from data_tools.commands.flags import command
from data_tools.settings import Settings, required, setting


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    output: Path = required("The JSON file to write, for fit_motion's --calibration.")
    bias: bool = setting(True, "Learn the protocol's systematic error, too.")


@command
def main(known: KnownCases, options: Options) -> None:
    """Learns a site's prior, bias and radius from pairs with landmarks, or from simulations.

    calibrate_fit --pairs=pairs/pairs.csv --output=site.json
    """
    from cganmotion.fitting.calibration import KIND
    from cganmotion.fitting.evaluation.cases import cases_of, detections_of, with_model
    from cganmotion.fitting.evaluation.learning import Calibrator
    from data_tools.io.outputs import check_replaceable
    from data_tools.pairs.table import read_pairs

    check_replaceable(options.output, KIND)
    models = known.models()
    if known.pairs:
        pairs = read_pairs(known.pairs, known.labels)
        cases = cases_of(pairs, detections_of(pairs, known.points))
        for model in models:
            cases = [
                with_model(*both, model, known.seed) for both in zip(cases, pairs, strict=True)
            ]
    else:
        cases = list(known.simulated(models))
    calibration = Calibrator(simulated=not known.pairs).learn(cases, options.bias)
    calibration.write(options.output)
    print(f"{calibration.basis_of_radius} Wrote {options.output}.")
    if known.pairs:
        print(f"To see what it gains: eval_fit --pairs={known.pairs} --folds=10")
