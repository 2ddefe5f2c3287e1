import numpy as np

from hb_detector.templates.windows import apply_box_deltas, compute_box_deltas


def test_compute_box_deltas_inverts_apply_box_deltas():
    random = np.random.default_rng(0)
    boxes = random.uniform((0, 0, 20, 20, -3), (500, 500, 200, 200, 3), (50, 5))
    boxes[::2, 2] *= -1
    deltas = random.normal(0, 0.2, (50, 5))
    np.testing.assert_allclose(
        compute_box_deltas(boxes, apply_box_deltas(boxes, deltas)), deltas, atol=1e-9
    )
