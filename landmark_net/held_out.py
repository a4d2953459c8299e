"""The frames that a detector may be scored on."""

import logging
from collections.abc import Sequence

from data_tools.errors import InputError
from data_tools.identity import KnownPatients
from data_tools.ultrasound.records import Frame, UltrasoundRecords
from landmark_net.detection.inference import LandmarkDetector
from landmark_net.runs import known_to

log = logging.getLogger(__name__)

OTHER_FRAMES = "other_frames"


def held_out(
    detectors: Sequence[LandmarkDetector], records: UltrasoundRecords, part: str = "test"
) -> list[Frame]:
    """The first run's `part`; or, of other records, every patient that it has not seen."""
    first = detectors[0].run
    if part == OTHER_FRAMES:
        return _other_frames(detectors, records)
    if part == "test":
        seen = first.seen
        patients = [patient for patient in records.patients if not seen.has_name(patient)]
    else:
        patients = [patient for patient in first.split[part] if patient in records.patients]
    copies = set()
    for run in (detector.run for detector in detectors):
        run.require_canvas(records)
        seen = run.seen if part == "test" else KnownPatients(tuple(run.split["train"]))
        if overlap := sorted(filter(seen.has_name, patients)):
            raise InputError(
                f"{run.folder}: has seen {overlap[0]}, whom {first.folder} holds out. "
                "Runs in one table must share a split."
            )
        if part == "validation" and (learnt := known_to(run.inherited, records)[1] & {*patients}):
            log.warning("Left out %s, whom --init_from learnt from.", ", ".join(sorted(learnt)))
            patients = [patient for patient in patients if patient not in learnt]
        copies |= {
            frame.patient
            for frame in records.frames(patients)
            if seen.has_image(frame.pixel_hash, records.pixels(frame))
        }
    if copies:
        log.warning(
            "Left out %s, who have copies of frames seen in training.", ", ".join(sorted(copies))
        )
    frames = records.frames(patient for patient in patients if patient not in copies)
    if not frames:
        raise InputError(
            f"{records.folder}: has no patient that {first.folder} has not seen. For other frames "
            f"of the patients that it was adapted to, pass --data and --split={OTHER_FRAMES}."
        )
    return frames


def _other_frames(detectors: Sequence[LandmarkDetector], records: UltrasoundRecords) -> list[Frame]:
    """Of the first run's training patients, the frames that no run has seen."""
    for detector in detectors:
        detector.run.require_canvas(records)
    trained = KnownPatients(tuple(detectors[0].run.split["train"]))
    hashes = {one for detector in detectors for one in detector.run.seen.hashes}
    frames = records.frames(filter(trained.has_name, records.patients))
    if not (frames := [frame for frame in frames if frame.pixel_hash not in hashes]):
        raise InputError(
            f"{records.folder}: has no other frames of the patients that "
            f"{detectors[0].run.folder} learnt from. Convert more of them, and pass --data."
        )
    return frames
