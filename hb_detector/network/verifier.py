"""The verifier: class logits and a box correction, from the backbone's features of a crop."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from hb_detector.core.boxes import Array, compute_box_sizes
from hb_detector.network.backbone import add_backbone, convert_images
from hb_detector.network.discriminant import Discriminant
from hb_detector.network.graph import INPUT, GraphBuilder
from hb_detector.network.histograms import HISTOGRAM_LENGTH, compute_hue_histograms
from hb_detector.network.images import ColourPyramid, create_transforms
from hb_detector.network.perceptron import Layer, compute_activations

# These define what the stored weights mean.
CROP_SIDE, CONTEXT = 96, 1.3
ASPECT_EXPONENT = 0.75  # how far a box is stretched towards a square
FEATURE_COUNT = 2724 + HISTOGRAM_LENGTH  # the backbone's, and then the colours
DELTA_GAIN = 5  # of the box correction
BATCH_SIZE = 8


class CropEncoder:
    """Computes a feature vector for each crop."""

    def __init__(self, backbone: Sequence[Layer], thread_count: int = 1) -> None:
        graph = GraphBuilder()
        (_, second, third, fourth, fifth, top), _ = add_backbone(graph, backbone, 6)
        pooling_sides = {second: 3, third: 2, fourth: 2, INPUT: 16}
        maps = [graph.add_pooling(tensor, side) for tensor, side in pooling_sides.items()]
        maps += [fifth, graph.add_node('GlobalAveragePool', top)]
        self._session = graph.create_session(maps, thread_count)

    def encode(self, crops: Array) -> Array:
        """Map uint8 (n, CROP_SIDE, CROP_SIDE, 3) crops to float32 (n, features)."""
        features = np.empty((len(crops), FEATURE_COUNT), np.float32)
        for start in range(0, len(crops), BATCH_SIZE):
            rows = slice(start, start + BATCH_SIZE)
            maps = self._session(convert_images(crops[rows], CROP_SIDE, CROP_SIDE))
            maps.append(compute_hue_histograms(crops[rows]))
            np.concatenate([x.reshape(len(x), -1) for x in maps], axis=1, out=features[rows])
        return features


def compute_crop_transforms(boxes: Array) -> Array:
    """Return the (n, 2, 3) maps from the frame to each box's crop."""
    sizes = compute_box_sizes(boxes)[:, None]
    sides = np.maximum(sizes * (boxes[:, 2:] / sizes) ** ASPECT_EXPONENT, 2)
    matrices = np.eye(2) * (CROP_SIDE / CONTEXT / sides)[:, None]
    return create_transforms(matrices, boxes[:, :2], CROP_SIDE / 2)


def encode_deltas(boxes: Array, targets: Array) -> Array:
    """Return the corrections that take `boxes` to `targets`."""
    offsets = (targets[:, :2] - boxes[:, :2]) / boxes[:, 2:]
    return DELTA_GAIN * np.hstack([offsets, np.log(targets[:, 2:] / boxes[:, 2:])])


def apply_deltas(boxes: Array, deltas: Array) -> Array:
    """Undo `encode_deltas`."""
    offsets, log_scales = np.hsplit(np.clip(deltas / DELTA_GAIN, -1, 1), 2)
    return np.hstack([boxes[:, :2] + offsets * boxes[:, 2:], boxes[:, 2:] * np.exp(log_scales)])


class VerifierOutput(NamedTuple):
    """The verifier's output for n boxes."""

    logits: Array  # (n, classes) of the perceptron
    similarities: Array  # (n, classes) of the discriminant
    boxes: Array  # corrected


class Verifier:
    """Runs two ensembles. Member k of each was trained without the images of fold k."""

    def __init__(
        self, encoder: CropEncoder, layers: Sequence[Layer], discriminant: Discriminant
    ) -> None:
        self._encoder, self._layers, self._discriminant = encoder, layers, discriminant
        self._blas = ThreadpoolController().select(user_api='blas')

    def verify(
        self, pyramid: ColourPyramid, boxes: Array, member: int | None = None
    ) -> VerifierOutput:
        """Return one member's output, or the mean."""
        if not len(boxes):
            scores = np.empty((0, self._discriminant.weights.shape[-1]))
            return VerifierOutput(scores, scores, boxes)
        transforms = compute_crop_transforms(boxes)
        crops = np.array([pyramid.warp(each, CROP_SIDE, CROP_SIDE) for each in transforms])
        features = self._encoder.encode(crops)
        with self._blas.limit(limits=1):  # its idle threads would spin on the other cores
            outputs = compute_activations(self._layers, features)[-1]
            scores = self._discriminant.compute_scores(features)
        output, score = (x.mean(0) if member is None else x[member] for x in (outputs, scores))
        boxes = apply_deltas(boxes, output[:, -4:])
        return VerifierOutput(output[:, :-4].astype(float), score.astype(float), boxes)
