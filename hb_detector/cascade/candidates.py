"""Propose boxes of all classes, and verify them with the network. Boxes are (cx, cy, w, h)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hb_detector.cascade.model import Cascade
from hb_detector.cascade.scanning import TemplateScanner
from hb_detector.core.boxes import Array, compute_box_sizes
from hb_detector.features.frame import FrameFeatures
from hb_detector.network import images
from hb_detector.network.perceptron import compute_sigmoid
from hb_detector.network.proposer import Proposals, Proposer, choose_scale, suppress_boxes
from hb_detector.network.verifier import CropEncoder, Verifier


@dataclass(frozen=True)
class CandidateParameters:
    """None of these depends on the detection threshold."""

    proposal_count: int = 96  # per frame and quarter turn
    min_proposal_probability: float = 0.2
    weak_proposal_count: int = 12  # below which weaker proposals are verified too
    min_weak_probability: float = 0.1
    proposal_iou: float = 0.55  # of their NMS
    unproposed_logit: float = -2.2  # stands for the proposer's, in a box that only a scan found
    batch_size: int = 12  # proposals that are verified together, best first
    continuation_logit: float = -1.0  # that one of them must reach, or the rest are skipped
    min_verifier_logit: float = -4.6  # to become a candidate
    merge_iou: float = 0.65  # of verified boxes that are averaged
    similarity_weight: float = 0.3  # in the score that selects among those, and among classes
    size_tolerance: float = 1.25  # factor by which a detection may exceed given size limits


PARAMETERS = CandidateParameters()
# By the number of quarter turns: the excess of `max_rotation` from which it is searched.
_TURN_ANGLES = {0: -math.inf, 1: math.pi / 6, 3: math.pi / 6, 2: math.pi / 2}


class Candidate(NamedTuple):
    """A box that the verifier did not reject."""

    box: Array
    class_index: int
    verifier_logit: float
    proposer_logit: float
    similarity: float  # the discriminant's score


class RotatedFrame(NamedTuple):
    """The frame after `turn_count` counter-clockwise quarter turns, with the proposals in it."""

    turn_count: int
    pyramid: images.ColourPyramid
    proposals: Proposals
    scanned_count: int = 0  # of the last proposals, which come from templates


class CandidateFinder:
    """`scanners` are by class index. Limits are as for `CascadeSearch`."""

    def __init__(
        self,
        cascade: Cascade,
        scanners: Mapping[int, TemplateScanner],
        min_size: float | None,
        max_size: float | None,
        max_rotation: float | None,
        thread_count: int,
    ) -> None:
        self._cascade, self._scanners = cascade, scanners
        self._min_size, self._max_size = min_size, max_size or math.inf
        self._proposer = Proposer(cascade.backbone, cascade.proposal_head, thread_count)
        encoder = CropEncoder(cascade.backbone, thread_count)
        self._verifier = Verifier(encoder, cascade.verifier, cascade.discriminant)
        # The network covers the rotations of its examples. For others, the frame is rotated.
        excess = (max_rotation or 0) - cascade.search_limits.max_rotation
        self._turn_counts = [turn for turn, angle in _TURN_ANGLES.items() if excess > angle]

    def propose(self, frame: FrameFeatures) -> list[RotatedFrame]:
        """Run the proposal head, and the scans."""
        limits, rotated_frames = self._cascade.search_limits, []
        default_size = self._cascade.get_min_size(frame.width, frame.height)
        scale = choose_scale(self._min_size or default_size, limits.min_size)
        image = frame.pyramid.image if frame.colour_image is None else frame.colour_image
        counts = (
            PARAMETERS.proposal_count,
            PARAMETERS.min_weak_probability,
            PARAMETERS.proposal_iou,
        )
        for turn_count in self._turn_counts:
            pyramid = images.ColourPyramid(np.ascontiguousarray(np.rot90(image, turn_count)))
            boxes, logits = self._proposer.propose(pyramid, scale, self._max_size, *counts)
            is_strong = compute_sigmoid(logits.max(1)) >= PARAMETERS.min_proposal_probability
            count = max(is_strong.sum(), PARAMETERS.weak_proposal_count)
            proposals = Proposals(boxes[:count], logits[:count])
            rotated_frames.append(RotatedFrame(turn_count, pyramid, proposals))
        return [self._add_scanned_boxes(frame, rotated_frames[0]), *rotated_frames[1:]]

    def _add_scanned_boxes(self, frame: FrameFeatures, upright: RotatedFrame) -> RotatedFrame:
        boxes, logits = upright.proposals
        for index, scanner in self._scanners.items():
            scanned, _ = scanner.propose(frame, self._min_size or 0, self._max_size)
            own_logits = np.full((len(scanned), logits.shape[1]), -np.inf)
            own_logits[:, index] = PARAMETERS.unproposed_logit
            boxes, logits = np.vstack([boxes, scanned]), np.vstack([logits, own_logits])
        count = len(boxes) - len(upright.proposals.boxes)
        return upright._replace(proposals=Proposals(boxes, logits), scanned_count=count)

    def find_candidates(
        self, frame: FrameFeatures, proposals: list[RotatedFrame], member: int | None = None
    ) -> list[Candidate]:
        """Verify the proposals, with one ensemble `member` or all, and merge duplicates."""
        rows = [self._verify_proposals(rotated_frame, member) for rotated_frame in proposals]
        columns = list(map(np.concatenate, zip(*rows, strict=True)))
        columns[0], _ = images.clip_boxes(columns[0], frame.width, frame.height)
        sizes, tolerance = compute_box_sizes(columns[0]), PARAMETERS.size_tolerance
        is_valid = (columns[0][:, 2:].min(1) >= 2) & (sizes <= self._max_size * tolerance)
        is_valid &= sizes >= (self._min_size or 0) / tolerance
        boxes, logits, priors, similarities, is_scanned = (x[is_valid] for x in columns)
        scores = logits + priors + PARAMETERS.similarity_weight * similarities
        classes, best = scores.argmax(1), scores.max(1)
        is_duplicate = images.compute_centred_iou(boxes, boxes) > PARAMETERS.merge_iou
        confidences = np.where(is_scanned, logits.max(1), (logits + priors).max(1))
        votes = is_duplicate * compute_sigmoid(confidences)
        candidates = []
        for row in suppress_boxes(boxes, best, PARAMETERS.merge_iou, len(boxes)):
            index, box = int(classes[row]), votes[row] @ boxes / votes[row].sum()
            prior = priors[is_duplicate[row], index].max()
            cues = logits[row, index], prior, similarities[row, index]
            candidates.append(Candidate(box, index, *cues))
        return candidates

    def _verify_proposals(self, rotated_frame: RotatedFrame, member: int | None) -> list[Array]:
        """Return the boxes in the original frame, their three scores, and which were scanned."""
        turn_count, pyramid, (proposed_boxes, priors), scanned_count = rotated_frame
        batches, count = [], len(priors) - scanned_count
        rows = np.append(np.arange(count, len(priors)), np.arange(count))  # scanned boxes first
        for batch in np.split(rows, np.arange(0, count, PARAMETERS.batch_size)[1:] + scanned_count):
            batches.append(self._verifier.verify(pyramid, proposed_boxes[batch], member))
            if not (batches[-1].logits >= PARAMETERS.continuation_logit).any():
                break
        logits, similarities, boxes = map(np.concatenate, zip(*batches, strict=True))
        rows = rows[: len(boxes)]
        is_scanned, priors = rows >= count, priors[rows]
        boxes[is_scanned] = proposed_boxes[count:]  # their templates have aligned them
        is_likely = is_scanned | (logits.max(1) >= PARAMETERS.min_verifier_logit)
        width, height = pyramid.width, pyramid.height
        for _ in range(turn_count):
            boxes = np.column_stack([height - boxes[:, 1], boxes[:, 0], boxes[:, 3], boxes[:, 2]])
            width, height = height, width
        return [x[is_likely] for x in (boxes, logits, priors, similarities, is_scanned)]
