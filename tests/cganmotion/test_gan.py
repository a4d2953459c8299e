import numpy as np
import pytest

from cganmotion.gan import MotionGan
from cganmotion.settings import GanSettings
from data_tools.commands.flags import parse_flags
from data_tools.nn.loop import compiled_step
from tests.helpers import ROOT, TINY_GAN


def batch(rng, size=8, count=4):
    return {
        "field": np.float32(rng.uniform(-1, 1, (count, size, size, size, 3))),
        "image": np.float32(rng.normal(size=(count, 10, 10, 10, 1))),
        "seed": np.int32(rng.integers(2**31, size=(5, 2))),
    }


def test_the_papers_flags_give_the_papers_architecture():
    lines = (ROOT / "prostate.flags").read_text().splitlines()
    own = [
        line for line in lines if line.startswith("--") and not line.startswith(("--data", "--run"))
    ]
    assert parse_flags([GanSettings], own) == [GanSettings()]
    gan = MotionGan(GanSettings(), 24)
    generator, discriminator = gan.sampler.generator, gan.discriminator
    assert [layer.channels for layer in gan.sampler.conditioner.layers] == [4, 8, 16]
    assert [layer.channels for layer in generator.deconvs[::-1]] == [16, 8, 4]
    assert [layer.kernel.shape[3] for layer in generator.convs[::-1]] == [32, 24, 20]
    assert [layer.kernel.shape[3:] for layer in discriminator.downs] == [
        (19, 32),
        (48, 64),
        (80, 128),
    ]
    assert [layer.kernel.shape[3] for layer in discriminator.ups] == [32, 64, 128]
    assert discriminator.minibatch.kernel.shape == (300, 5, 100)
    image = np.zeros((1, 60, 60, 60, 1), "f")
    assert gan.sampler(np.ones((2, 100), "f"), image).shape == (2, 24, 24, 24, 3)


@pytest.mark.parametrize("conditioned", [True, False])
def test_updates_come_in_order_and_each_changes_only_its_own_network(conditioned, monkeypatch):
    gan = MotionGan(GanSettings(**TINY_GAN, conditioned=conditioned, weight_decay=0), 6)
    descend, changed = gan.descend, []

    def weights():
        return {n: [v.numpy() for v in net.trainable_variables] for n, net in gan.networks.items()}

    def watched(*arguments):
        before = weights()
        descend(*arguments)
        changed.append(
            [n for n, now in weights().items() if not all(map(np.array_equal, now, before[n]))]
        )

    monkeypatch.setattr(MotionGan, "descend", staticmethod(watched))
    gan.train_step(batch(np.random.default_rng(0), size=6))
    assert changed == [["discriminator"], ["generator"], ["conditioner"]][: 2 + conditioned]


def test_a_tiny_gan_learns_a_known_conditional_distribution():
    """The image's sign sets the sign of the shift along x. Along y it is N(0, 0.2) regardless."""
    changes = {"conditioner_channels": 2, "generator_channels": 32, "discriminator_channels": 4}
    changes |= {"learning_rate": 1e-3, "average_decay": 0.97, "minibatch_features": 32}
    changes |= {"conditioner_dropout": 0, "generator_dropout": 0, "minibatch_kernels": 30}
    changes |= {"instance_noise": 0.5, "l2_weight": 0.02, "noise_size": 32}
    gan = MotionGan(GanSettings(**TINY_GAN | changes), 4)
    step, rng = compiled_step(gan), np.random.default_rng(0)
    noise = rng.standard_normal((300, 32), np.float32)

    def has_learnt(sign):
        fields = gan.average(noise, np.full((1, 4, 4, 4, 1), sign, "f")).numpy()
        shifts = fields.mean(axis=(1, 2, 3))
        return (
            np.allclose(shifts.mean(axis=0), [0.5 * sign, 0, 0], atol=0.06)
            and 0.12 < shifts[:, 1].std() < 0.28
            and shifts[:, [0, 2]].std(axis=0).max() < 0.05
        )

    assert not has_learnt(1)
    # Training is chaotic, so the step at which it arrives depends on the CPU's rounding.
    for count in range(1, 1501):
        signs = rng.permutation([-1, 1] * 8)
        shifts = np.column_stack([0.5 * signs, rng.normal(0, 0.2, 16), np.zeros(16)])
        fields = np.tile(shifts[:, None, None, None], (1, 4, 4, 4, 1))
        images = np.tile(signs[:, None, None, None, None], (1, 4, 4, 4, 1))
        step(batch(rng, 1) | {"field": np.float32(fields), "image": np.float32(images)})
        if count % 50 == 0 and has_learnt(1) and has_learnt(-1):
            return
    pytest.fail("the samples never took the known distribution")


def test_initial_weights_depend_on_the_seed_and_the_member_alone():
    def kernel(seed, stream):
        gan = MotionGan(GanSettings(**TINY_GAN, seed=seed), 8, stream)
        return np.concatenate([weight.numpy().ravel() for weight in gan.weights]).tobytes()

    assert kernel(0, 1) == kernel(0, 1)
    assert len({kernel(0, 1), kernel(1, 1), kernel(0, 2)}) == 3


@pytest.mark.parametrize("form", ["decoupled", "penalty"])
def test_weight_decay_shrinks_kernels_in_either_form(form):
    def after_a_step(decay):
        settings = GanSettings(**TINY_GAN, weight_decay=decay, weight_decay_form=form)
        gan = MotionGan(settings, 6)
        before = gan.discriminator.projection.kernel.numpy()
        gan.train_step(batch(np.random.default_rng(0), size=6))
        return before, gan.discriminator.projection.kernel.numpy()

    (start, plain), (_, decayed) = after_a_step(0), after_a_step(10)
    if form == "decoupled":
        np.testing.assert_allclose(decayed, plain - 2e-4 * 10 * start, atol=1e-6)
    else:  # Adam's first step is its rate, against the gradient: here mostly the penalty's.
        large = np.abs(start) > 0.05
        np.testing.assert_allclose(
            (start - decayed)[large], 2e-4 * np.sign(start[large]), rtol=0.01
        )
