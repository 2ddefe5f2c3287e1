import cv2
import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from hb_detector import Box
from hb_detector.augmentation.negatives import render_clutter

# Asymmetric outlines that fill the box from (-1, -1) to (1, 1).
OUTLINES = {
    'flag': [(-1, -1), (1, -1), (0.4, -0.5), (1, 0), (-0.4, 0), (-0.4, 1), (-1, 1)],
    'boat': [(-1, 0.25), (-0.1, 0.25), (-0.1, -1), (0.6, 0.25), (1, 0.25), (0.6, 1), (-0.7, 1)],
}


@pytest.fixture(scope='module', autouse=True)
def limit_blas_threads():
    """Use one thread, as `train_model` does: more are slower on these small matrices."""
    with threadpool_limits(1):
        yield


@pytest.fixture(scope='session')
def render_object():
    def render(random, box, name='flag'):
        """Return grey clutter with an object in `box`, and the object's upright box."""
        cx, cy, w, h, angle = box
        points = complex(cx, cy) + np.array(OUTLINES[name]) @ (w / 2, 0.5j * h) / np.exp(1j * angle)
        corners = np.column_stack([points.real, points.imag]).round().astype(np.int32)
        image = cv2.cvtColor(render_clutter(random), cv2.COLOR_BGR2GRAY)
        cv2.polylines(image, [corners], True, 255, round(h / 12), cv2.LINE_AA)
        cv2.fillPoly(image, [corners], 40, cv2.LINE_AA)
        return image, Box(*cv2.boundingRect(corners))

    return render
