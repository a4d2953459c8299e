import numpy as np
import pytest
import tensorflow as tf

from cganmotion import MotionGan
from cganmotion.gan import losses
from cganmotion.settings import GanSettings
from data_tools.motion_records import MotionGrids
from tests.helpers import TINY_GAN, one_step, with_random_weights

GRIDS = MotionGrids(fov_mm=30, image_mm=3)
RNG = np.random.default_rng(0)
BATCH = {
    "field": tf.constant(RNG.uniform(-1, 1, (4, 6, 6, 6, 3)), tf.float32),
    "image": tf.constant(RNG.normal(size=(4, 10, 10, 10, 1)), tf.float32),
}


@pytest.mark.parametrize("conditioned", [True, False])
def test_updates_come_in_order_and_each_changes_only_its_own_network(conditioned, monkeypatch):
    gan = MotionGan(GanSettings(**TINY_GAN, conditioned=conditioned, weight_decay=0), GRIDS)
    gan.compile()
    apply_gradients, changed = gan.apply_gradients, []

    def weights():
        return {n: [v.numpy() for v in net.trainable_variables] for n, net in gan.networks.items()}

    def watched(*arguments):
        before, logs = weights(), apply_gradients(*arguments)
        changed.append(
            [n for n, now in weights().items() if not all(map(np.array_equal, now, before[n]))]
        )
        return logs

    monkeypatch.setattr(MotionGan, "apply_gradients", staticmethod(watched))
    gan.train_step(BATCH)
    assert changed == [["discriminator"], ["generator"], ["conditioner"]][: 2 + conditioned]


def test_each_network_descends_its_own_equation_with_the_papers_constants(monkeypatch):
    settings = GanSettings(**TINY_GAN, conditioner_dropout=0, generator_dropout=0)
    gan, descended = with_random_weights(MotionGan(settings, GRIDS)), {}
    gan.compile()
    noise, real = tf.constant(RNG.normal(size=(4, 6)), tf.float32), BATCH["field"]
    monkeypatch.setattr("data_tools.training.replicas.normal", lambda *_: noise)
    record = staticmethod(lambda name, loss, _: descended.update({name: float(loss)}) or {})
    monkeypatch.setattr(MotionGan, "apply_gradients", record)
    gan.train_step(BATCH)
    features = gan.conditioner(BATCH["image"], training=True)
    fake = gan.generator([noise, *features], training=True)
    real_logits, fake_logits = (gan.discriminator([one, *features]) for one in (real, fake))
    assert descended == pytest.approx(
        {
            "discriminator": float(losses.discriminator_loss(real_logits, fake_logits, 0.9)),
            "generator": float(
                losses.generator_loss(fake_logits) + losses.l2_loss(real, fake, 0.01)
            ),
            "conditioner": float(losses.conditioner_loss(real_logits)),
        },
        rel=1e-4,
    )


def test_noise_is_unit_gaussian_and_like_dropout_depends_on_the_step_alone(monkeypatch):
    gan, passed = MotionGan(GanSettings(**TINY_GAN | {"noise_size": 500}), GRIDS), []
    gan.compile()
    call = gan.generator.call
    monkeypatch.setattr(MotionGan, "apply_gradients", lambda *_: {})
    monkeypatch.setattr(gan.generator, "call", lambda x, **k: passed.append(x) or call(x, **k))
    for step in (0, 1, 0):
        gan.step.assign(step)
        gan.train_step(BATCH)
    noise = passed[0][0].numpy()
    assert (noise.mean(), noise.std(), np.mean(noise**4)) == pytest.approx(
        (0, 1, 3), rel=0.15, abs=0.07
    )
    for first, second, again in list(zip(*passed, strict=True))[:2]:
        assert np.array_equal(first, again) and not np.array_equal(first, second)


def test_a_tiny_gan_learns_a_known_conditional_distribution():
    """The image's sign sets the sign of the shift along x. Along y it is N(0, 0.2) regardless."""
    changes = {"conditioner_channels": 2, "generator_channels": 32, "discriminator_channels": 4}
    changes |= {"learning_rate": 1e-3, "average_decay": 0.97, "minibatch_features": 32}
    changes |= {"conditioner_dropout": 0, "generator_dropout": 0, "minibatch_kernels": 30}
    changes |= {"instance_noise": 0.5, "l2_weight": 0.02, "noise_size": 32}
    gan = MotionGan(GanSettings(**TINY_GAN | changes), MotionGrids(fov_mm=20, image_mm=5))
    gan.compile()
    rng = np.random.default_rng(0)
    step = tf.function(gan.train_step, autograph=False)
    noise = rng.standard_normal((300, 32), np.float32)

    def has_learnt(sign):
        fields = gan({"noise": noise, "image": np.full((300, 4, 4, 4, 1), sign, "f")}).numpy()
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
        step({"field": np.float32(fields), "image": np.float32(images)})
        if count % 50 == 0 and has_learnt(1) and has_learnt(-1):
            return
    pytest.fail("the samples never took the known distribution")


def test_initial_weights_depend_on_the_seed_and_the_member_alone():
    def kernel(seed, stream):
        gan = MotionGan(GanSettings(**TINY_GAN, seed=seed), GRIDS, groups=[stream])
        return np.concatenate(
            [weight.numpy().ravel() for weight in gan.trainable_weights]
        ).tobytes()

    assert kernel(0, 1) == kernel(0, 1)
    assert len({kernel(0, 1), kernel(1, 1), kernel(0, 2)}) == 3


@pytest.mark.parametrize("form", ["decoupled", "penalty"])
def test_weight_decay_shrinks_kernels_in_either_form(form):
    def after_a_step(decay):
        settings = GanSettings(**TINY_GAN, weight_decay=decay, weight_decay_form=form)
        gan = MotionGan(settings, GRIDS)
        gan.compile()
        kernel = gan.discriminator.get_layer("projection").kernel
        before, _ = kernel.numpy(), one_step(gan, BATCH)
        return before, kernel.numpy()

    (start, plain), (_, decayed) = after_a_step(0), after_a_step(10)
    if form == "decoupled":
        np.testing.assert_allclose(decayed, plain - 2e-4 * 10 * start, atol=1e-6)
    else:  # Adam's first step is its rate, against the gradient: here mostly the penalty's.
        large = np.abs(start) > 0.05
        np.testing.assert_allclose(
            (start - decayed)[large], 2e-4 * np.sign(start[large]), rtol=0.01
        )
