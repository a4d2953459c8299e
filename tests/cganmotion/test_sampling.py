import json
import shutil

import h5py
import numpy as np
import pytest
import SimpleITK as sitk
import tensorflow as tf

from cganmotion import export
from cganmotion.commands import export_motion
from cganmotion.commands.sample_motion import main
from cganmotion.gan.layers import network_image
from cganmotion.loading import load_model
from cganmotion.sampling import write_samples
from cganmotion.settings import SampleSettings
from data_tools.errors import InputError
from data_tools.geometry import LPS_SIGNS, Volume
from data_tools.training.checkpoints import MODEL, save_weights
from data_tools.training.onnx_cache import onnx_runner
from data_tools.volumes import read_field, read_volume
from tests.helpers import flags, refusal


def test_members_are_drawn_by_their_priors_and_loaded_from_their_own_files(
    gan_run, motion_records, tmp_path
):
    folder = shutil.copytree(gan_run, tmp_path / "run")
    for member, value in (("member3", -0.5), ("member7", 0.25)):
        sampler = load_model(folder).samplers[0]
        sampler.generator.get_layer("conv0").set_weights(
            [np.zeros((3, 3, 3, 6, 3)), np.full(3, np.arctanh(value))]
        )
        save_weights(sampler, folder / member / MODEL, step=3)
    model = load_model(folder)
    fields = np.concatenate(list(model.chunks(motion_records.image("case0"), 1500, seed=0)))
    scaled = fields[:, 0, 0, 0, 0] / model.scale_mm
    assert np.isclose(scaled, -0.5).mean() == pytest.approx(0.3, abs=0.04)
    assert np.isclose(scaled, 0.25).mean() == pytest.approx(0.7, abs=0.04)


@pytest.mark.parametrize("kind", ["gan_run", "basis_run"])
def test_nifti_and_hdf5_hold_the_same_fields_in_the_mrs_space(kind, request, patients, tmp_path):
    mr = patients / "case0" / "mr.nii.gz"
    common = flags(ckpt=request.getfixturevalue(kind), image=mr, samples=3, seed=4, summary=True)
    assert main([*common, f"--output={tmp_path / 'u.h5'}"]) == 0
    assert main([*common, f"--output={tmp_path / 'u'}", "--warped"]) == 0
    with h5py.File(tmp_path / "u.h5") as file:
        fields, affine = file["displacement"][:], file["affine"][:]
    assert fields.shape == (3, 8, 8, 8, 3)
    np.testing.assert_allclose((affine @ [3.5, 3.5, 3.5, 1])[:3], [12, -20, 7], atol=1e-4)
    image = sitk.ReadImage(tmp_path / "u" / "sample_0001.nii.gz", sitk.sitkVectorFloat64)
    point = (affine @ [2, 5, 3, 1])[:3]
    moved = sitk.DisplacementFieldTransform(image).TransformPoint(LPS_SIGNS * point) * LPS_SIGNS
    np.testing.assert_allclose(moved, point + fields[1, 2, 5, 3], atol=1e-4)
    np.testing.assert_allclose(
        read_field(tmp_path / "u/mean.nii.gz").array, fields.mean(0), atol=1e-5
    )
    spread = np.sqrt(fields.var(axis=0).sum(axis=-1))
    np.testing.assert_allclose(read_volume(tmp_path / "u/spread.nii.gz").array, spread, atol=1e-5)
    warped = read_volume(tmp_path / "u" / "warped_0001.nii.gz")
    assert warped.at([moved]) == pytest.approx(read_volume(mr).at([point]), rel=0.05)


@pytest.mark.parametrize("fault", ["no run", "newer", "pickle", "damaged", "untrained"])
def test_bad_runs_are_refused_without_running_code(fault, gan_run, patients, tmp_path, capsys):
    folder = shutil.copytree(gan_run, tmp_path / "run")
    if fault == "no run":
        (folder / "run.json").unlink()
    elif fault == "newer":
        (folder / "run.json").write_text(json.dumps({"format_version": 99}))
    elif fault == "pickle":
        (folder / "member3" / MODEL).unlink()
        np.savez(folder / "member3" / "checkpoint.npz", step=np.array([{}], object))
    elif fault == "damaged":
        (folder / "member3" / MODEL).write_text("damaged")
    else:
        shutil.rmtree(folder / "member3")
    mr = patients / "case0" / "mr.nii.gz"
    message = refusal(main, capsys, ckpt=folder, image=mr, output=tmp_path / "u")
    assert {"no run": "not a run", "damaged": "cannot be read", "untrained": "no checkpoint"}.get(
        fault, fault
    ) in message
    assert not (tmp_path / "u").exists()


@pytest.mark.parametrize("kind", ["gan_run", "basis_run"])
def test_exports_agree_with_keras(kind, request, motion_records, tmp_path):
    model, image = load_model(request.getfixturevalue(kind)), motion_records.image("case0")
    assert export_motion.main(flags(ckpt=model.run.folder, output=tmp_path)) == 0
    noise = np.random.default_rng(0).standard_normal((3, 6 if kind == "gan_run" else 4), np.float32)
    inputs = {"image": image.array[None, ..., None], "noise": noise}
    if kind == "gan_run":
        seen = network_image(image.array, 10)[None]
        cases = [
            (
                inputs | {"member": np.array(index, "i4")},
                model.scale_mm * sampler({"noise": noise, "image": seen}),
            )
            for index, sampler in enumerate(model.samplers)
        ]
    else:
        basis = model.basis(image)
        cases = [(inputs, basis[0] + np.tensordot(noise, basis[1:], 1))]
    saved = tf.saved_model.load(str(tmp_path / "saved_model"))
    onnx = onnx_runner((tmp_path / "model.onnx").read_bytes())
    for given, expected in cases:
        served = saved.signatures["serving_default"](**given)["displacement"]
        np.testing.assert_allclose(served, expected, atol=1e-4)
        np.testing.assert_allclose(onnx(*given.values())[0], expected, atol=1e-4)


def test_a_symmetric_basis_model_mirrors_with_the_mr_and_exports(
    basis_run, motion_records, tmp_path
):
    model, image = load_model(basis_run), motion_records.image("case0")
    model.mirror = np.kron(np.eye(5), np.diag([-1, 1, 1])).astype("f")
    basis = model.basis(image)
    mirrored = model.basis(Volume(image.array[::-1], image.grid))
    np.testing.assert_allclose(mirrored, basis[:, ::-1] * [-1, 1, 1], atol=1e-4)
    export.export_motion(model, tmp_path)
    onnx = onnx_runner((tmp_path / "model.onnx").read_bytes())
    mean = onnx(image.array[None, ..., None], np.zeros((1, 4), "f"))[0][0]
    np.testing.assert_allclose(mean, basis[0], atol=1e-4)


def test_samples_replace_earlier_samples_and_never_a_sweep(basis_run, patients, tmp_path):
    model, output = load_model(basis_run), tmp_path / "sweep.h5"
    for _ in range(2):
        write_samples(model, patients / "case0/mr.nii.gz", output, SampleSettings(samples=1))
    with h5py.File(output, "w") as file:
        file["frames"] = np.ones((2, 3, 3))
    with pytest.raises(InputError, match="not as this command wrote it"):
        write_samples(model, patients / "case0/mr.nii.gz", output, SampleSettings(samples=1))
    with h5py.File(output) as file:
        assert list(file) == ["frames"]


def test_no_basis_sample_repeats_another(basis_run, motion_records):
    fields = next(load_model(basis_run).chunks(motion_records.image("case0"), 300, seed=0))
    assert len(np.unique(fields.reshape(300, -1), axis=0)) == 300
