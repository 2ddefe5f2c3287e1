import numpy as np
import pytest

from hb_detector.network import hues, images, samples, verifier
from hb_detector.network.proposer import suppress_boxes


@pytest.mark.parametrize('seed', range(10))
def test_warp_moves_a_blob_to_its_transformed_box(seed):
    random, image = np.random.default_rng(seed), np.zeros((401, 403), np.uint8)
    image[180:220, 170:230] = 255
    matrix = samples.draw_rotations(np.array([True]), random)[0] * 2 ** random.uniform(-2, 0)
    transform = images.create_transforms(matrix, random.uniform(190, 210, 2), 40.0)
    weights = images.ColourPyramid(image).warp(transform, 80, 80, is_reflected=True)[..., 0]
    centroid = [np.average(index + 0.5, weights=weights) for index in np.indices((80, 80))[::-1]]
    box = images.transform_boxes(np.array([200, 200, 60, 40]), transform)
    assert centroid == pytest.approx(box[:2], abs=0.15)


def test_box_deltas_round_trip():
    boxes, targets = np.random.default_rng(0).uniform(40, 60, (2, 50, 4))
    actual = verifier.apply_deltas(boxes, verifier.encode_deltas(boxes, targets))
    np.testing.assert_allclose(actual, targets)


@pytest.mark.parametrize('seed', range(5))
def test_nms_matches_the_greedy_definition(seed):
    random = np.random.default_rng(seed)
    boxes, scores, expected = random.uniform(10, 60, (80, 4)), random.random(80), []
    ious = images.compute_centred_iou(boxes, boxes)
    for index in np.argsort(-scores):
        expected += [index] * bool((ious[index, expected] <= 0.4).all())
    assert suppress_boxes(boxes, scores, 0.4, 10).tolist() == expected[:10]


def make_scene(colour, background=(128, 128, 128)):
    image = np.full((100, 100, 3), background, np.uint8)
    image[30:70, 30:70] = colour
    return samples.Scene(
        images.ColourPyramid(image), np.array([[50.0, 50, 40, 40]]), np.zeros(1, int), 0
    )


def test_only_a_consistent_own_colour_is_a_class_hue():
    blue, red, green = (200, 40, 40), (40, 40, 200), (40, 200, 40)
    (hue,) = hues.find_class_hues([make_scene(blue), make_scene((150, 60, 50))], 1)
    assert hue == pytest.approx(-2 * np.pi / 3, abs=0.1)
    for scenes in (list(map(make_scene, (blue, red, green))), [make_scene(green, green)]):
        assert np.isnan(hues.find_class_hues(scenes, 1)).all()
    crop = make_scene(blue).pyramid.get_level(0)[18:82, 18:82].copy()
    repainted = hues.repaint_crop(crop, hue, 0.0)
    assert repainted[32, 32].argmax() == 2 and (repainted[0, 0] == 128).all()
