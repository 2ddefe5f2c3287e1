"""The worst false negatives and false positives, each with an image crop, in bounded memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np

from hb_detector.core.annotations import Detection, Label
from hb_detector.core.boxes import Array, Box, compute_iou
from hb_detector.evaluation.metrics import FALSE_POSITIVE, MIN_IOU, Match


@dataclass(frozen=True)
class CaseConfig:
    """Tuning constants of the report's error cases."""

    max_count: int = 12  # of each error type
    interval_ns: int = 5 * 10**8  # of a recording, which contributes at most one case
    min_nearby_iou: float = 0.1  # from which a detection is associated with an object
    crop_size: tuple[int, int] = (400, 300)  # width and height in pixels
    crop_margin: float = 1.5  # the crop's extent relative to that of the bounding boxes


CASE_CONFIG = CaseConfig()


@dataclass
class ErrorCase:
    """One false negative or false positive."""

    is_false_positive: bool
    class_name: str
    severity: tuple[float, float]
    reason: str
    label: Label | None
    detection: Detection | None
    source: str = ''
    frame_name: str = ''
    group_id: int | str = 0
    window: Box | None = None  # of the crop, in the frame's pixels
    jpeg: bytes = b''


class ScoredFrame(NamedTuple):
    """A frame whose detections have been matched to its labels."""

    name: str
    group_id: int | str  # shared by neighbouring frames of a recording
    labels: Sequence[Label]
    detections: Sequence[Detection] | None  # None if the detector published no result
    matches: Sequence[Match]
    read_image: Callable[[], Array | None]  # called only if a case is kept


class ErrorCaseCollector:
    """Keeps a source's most severe errors at `threshold`, for each error type and class."""

    def __init__(self, source: str, threshold: float) -> None:
        self._source, self._threshold = source, threshold
        self.cases: dict[tuple[bool, str], list[ErrorCase]] = defaultdict(list)

    def add_frame(self, frame: ScoredFrame) -> None:
        """Keep those of the frame's errors that are among the most severe so far."""
        for case in self._find_errors(frame):
            kept = self.cases[case.is_false_positive, case.class_name]
            # It competes with its group's case, or else for the last slot.
            group_indices = (i for i, other in enumerate(kept) if other.group_id == frame.group_id)
            index = next(group_indices, CASE_CONFIG.max_count - 1)
            if index < len(kept) and case.severity <= kept[index].severity:
                continue
            image = frame.read_image()
            case.source, case.frame_name, case.group_id = self._source, frame.name, frame.group_id
            boxes = [item.box for item in (case.label, case.detection) if item]
            case.window = _fit_window(boxes, image)
            case.jpeg = b'' if image is None else _encode_crop(image, case.window)
            del kept[index : index + 1]
            kept.append(case)
            kept.sort(key=lambda case: case.severity, reverse=True)

    def _find_errors(self, frame: ScoredFrame) -> Iterator[ErrorCase]:
        pairs = list(zip(frame.detections or (), frame.matches, strict=True))
        matched = {match.label_index: detection for detection, match in pairs}
        unmatched = [detection for detection, match in pairs if match.outcome == FALSE_POSITIVE]
        # False negatives rank by the threshold that would detect them, and then by area.
        for index, label in enumerate(frame.labels):
            detection = matched.get(index)
            if label.ignore or (detection and detection.score >= self._threshold):
                continue
            if detection:
                severity, reason = -detection.score, 'Confidence below the threshold'
            elif frame.detections is None:
                severity, reason = -np.inf, 'No result for this frame'
            else:
                same_class = [other for other in unmatched if other.label == label.name]
                detection, iou = _find_nearest(label.box, same_class)
                severity, reason = np.inf, f'Best IoU is {iou:.2f}' if detection else 'No detection'
            area = label.box.w * label.box.h
            yield ErrorCase(False, label.name, (severity, area), reason, label, detection)
        for detection in (item for item in unmatched if item.score >= self._threshold):
            label, iou = _find_nearest(detection.box, frame.labels)
            if label and label.name == detection.label:
                reason = 'Duplicate detection' if iou >= MIN_IOU else f'IoU is only {iou:.2f}'
            else:
                reason = f'Labelled as {label.name}' if label else 'No label here'
            yield ErrorCase(True, detection.label, (detection.score, 0), reason, label, detection)


def _find_nearest(box: Box, candidates: Sequence[Label | Detection]) -> tuple[Any, float]:
    ious = np.append(compute_iou(box, [candidate.box for candidate in candidates]), 0)
    index, iou = int(ious.argmax()), ious.max()
    return candidates[index] if iou >= CASE_CONFIG.min_nearby_iou else None, iou


def _fit_window(boxes: list[Box], image: Array | None) -> Box:
    """Return a window of the crop's aspect ratio around `boxes`, inside the image if it fits."""
    corners = np.array([(x, y, x + w, y + h) for x, y, w, h in boxes])
    low, high = corners[:, :2].min(axis=0), corners[:, 2:].max(axis=0)
    scale = max(CASE_CONFIG.crop_margin * ((high - low) / CASE_CONFIG.crop_size).max(), 0.2)
    size = np.array(CASE_CONFIG.crop_size) * scale
    corner = (low + high - size) / 2
    if image is not None:
        slack = np.array(image.shape[1::-1]) - size
        corner = np.where(slack < 0, slack / 2, np.clip(corner, 0, np.abs(slack)))
    return Box(*corner.tolist(), *size.tolist())


def _encode_crop(image: Array, window: Box) -> bytes:
    warp_scale = scale = CASE_CONFIG.crop_size[0] / window.w
    if scale < 0.5:  # warping alone would alias
        size = [max(1, round(side * scale)) for side in image.shape[1::-1]]
        image, warp_scale = cv2.resize(image, size, interpolation=cv2.INTER_AREA), 1.0
    shift = (warp_scale - 1) / 2  # OpenCV puts pixel centres at integer coordinates
    matrix = np.array(
        [[warp_scale, 0, shift - scale * window.x], [0, warp_scale, shift - scale * window.y]]
    )
    crop = cv2.warpAffine(image, matrix, CASE_CONFIG.crop_size, borderValue=(32, 32, 32))
    return cv2.imencode('.jpg', crop, (cv2.IMWRITE_JPEG_QUALITY, 85))[1].tobytes()
