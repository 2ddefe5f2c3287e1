import numpy as np

from hb_detector.network.optimiser import PerceptronTrainer, compute_rate_factor
from hb_detector.network.perceptron import compute_activations


def test_members_learn_their_own_targets_and_export_undoes_standardisation():
    random = np.random.default_rng(0)
    inputs = random.normal(0, 1, (256, 4)).astype(np.float32)
    targets = np.stack([np.abs(inputs[:, :2]), -inputs[:, 2:]])
    trainer = PerceptronTrainer((4, 16, 16, 2), 2, random)
    for step in range(400):
        errors = trainer.predict(inputs) - targets
        trainer.update(errors / len(inputs), 0.03 * compute_rate_factor(step, 400), 0)
    assert np.abs(errors).mean() < 0.05
    mean, std = random.normal(0, 5, 4), random.uniform(1, 3, 4)
    outputs = compute_activations(trainer.export_layers(mean, std), inputs * std + mean)[-1]
    np.testing.assert_allclose(outputs, trainer.predict(inputs), atol=1e-3)
