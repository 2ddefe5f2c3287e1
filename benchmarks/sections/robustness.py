"""AP with degraded test images, and with degraded training labels."""

import math
from dataclasses import replace

import cv2
import numpy as np
import protocol
from numpy.random import Generator
from protocol import Options, Row, Rows

from hb_detector import Box, Detection, LabelledImage, Model, OrientedBox
from hb_detector.core.boxes import compute_iou
from hb_detector.core.settings import DEFAULT_THRESHOLD
from hb_detector.evaluation.metrics import ScoredBox

Images = list[LabelledImage]


def is_confident_match(score: float, box: Box, image: LabelledImage) -> bool:
    iou = compute_iou(box, [label.box for label in image.labels]).max(initial=0)
    return score >= DEFAULT_THRESHOLD and iou >= 0.5


def rotate_randomly(image: np.ndarray, rng: Generator) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the rotated image without cropping, the affine matrix, and the angle in radians."""
    (height, width), angle = image.shape[:2], rng.uniform(-math.pi, math.pi)
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    size = (round(width * cos + height * sin), round(width * sin + height * cos))
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), math.degrees(angle), 1)
    matrix[:, 2] += np.subtract(size, (width, height)) / 2
    return cv2.warpAffine(image, matrix, size, borderMode=cv2.BORDER_REPLICATE), matrix, angle


def score_rotation(model: Model, images: Images, rng: Generator) -> Row:
    """Rotate each image, and its detections back, so that a wrong angle lowers the IoU."""
    detect = protocol.create_detect_function(model, threshold=0, max_rotation=180)
    results, angle_errors = [], []
    for image in images:
        rotated, matrix, angle = rotate_randomly(image.image, rng)
        inverse, scored_boxes = cv2.invertAffineTransform(matrix), []
        for detection in detect(rotated):
            cx, cy, w, h, detected_angle = detection.oriented_box
            box = OrientedBox(*inverse @ (cx, cy, 1), w, h, detected_angle - angle)
            scored_boxes.append(ScoredBox(detection.label, detection.score, box.upright()))
            if is_confident_match(detection.score, box.upright(), image):
                angle_errors.append(abs(math.degrees(math.remainder(box.angle, math.tau))))
        results.append((image.labels, scored_boxes))
    return {'AP': protocol.compute_metrics(results)['AP'], 'angle_error': np.median(angle_errors)}


def score_occlusion(model: Model, images: Images, rng: Generator) -> Row:
    """Paste an unrelated image over one quadrant of each box."""
    occluder_paths = sorted((protocol.DATA_DIRECTORY / 'background').glob('*.jpg'))
    detect = protocol.create_detect_function(model, threshold=0)
    diagrams = model.classes[0].build_diagrams()
    results, is_missing = [], {True: [], False: []}  # by whether the part is occluded
    for image in images:
        pixels, mask = image.image.copy(), np.zeros(image.image.shape[:2], bool)
        for x, y, w, h in (label.box for label in image.labels):
            left, top = np.maximum((x, y) + rng.integers(2, size=2) * (w / 2, h / 2), 0)
            mask[round(top) : round(top + h / 2), round(left) : round(left + w / 2)] = True
        path = occluder_paths[rng.integers(len(occluder_paths))]
        occluder = cv2.imread(str(path), int(pixels.ndim == 3))
        pixels[mask] = cv2.resize(occluder, mask.shape[::-1])[mask]
        results.append((image.labels, detections := detect(pixels)))
        for detection in detections:
            if is_confident_match(detection.score, detection.box, image):
                anchors = compute_part_anchors(detection, diagrams[detection.view])
                for index, (x, y) in enumerate(anchors.clip(0, np.subtract(mask.T.shape, 1))):
                    is_missing[bool(mask[y, x])].append(index in detection.missing_parts)
    return {
        'AP': protocol.compute_metrics(results)['AP'],
        'occluded_missing': np.mean(is_missing[True]),
        'visible_missing': np.mean(is_missing[False]),
    }


def compute_part_anchors(detection: Detection, diagram) -> np.ndarray:
    """Return the (part_count, 2) integer pixel positions where the model expects the parts."""
    origin, right, _, below = detection.oriented_box.corners()
    positions = (np.array(diagram.parts)[:, :2] - diagram.box[:2]) / diagram.box[2:4] + 0.5
    return (origin + positions @ [right - origin, below - origin]).astype(int)


def score_motion_blur(model: Model, images: Images, rng: Generator) -> Row:
    """Blur over a tenth of the object's size, or of the task's median in an empty image."""

    def compute_median_size(labels) -> float:
        return np.median([math.sqrt(label.box.w * label.box.h) for label in labels])

    default_size = compute_median_size([label for image in images for label in image.labels])

    def blur_image(image: LabelledImage) -> LabelledImage:
        length = (compute_median_size(image.labels) if image.labels else default_size) / 10
        path = np.linspace(-0.5, 0.5, 200) * length * np.exp(1j * rng.uniform(0, math.pi))
        edges = np.arange(-math.ceil(length / 2), math.ceil(length / 2) + 2) - 0.5
        kernel = np.histogram2d(path.imag, path.real, edges)[0] / len(path)
        return replace(image, image=cv2.filter2D(image.image, -1, kernel))

    return {'AP': protocol.compute_ap(model, map(blur_image, images))}


def score_low_light(model: Model, images: Images, rng: Generator) -> Row:
    """Halve the brightness, and add Gaussian noise with a std of 4 grey levels."""

    def darken_image(image: LabelledImage) -> LabelledImage:
        pixels = image.image / 2 + 4 * rng.standard_normal(image.image.shape, np.float32)
        return replace(image, image=pixels.clip(0, 255).astype(np.uint8))

    return {'AP': protocol.compute_ap(model, map(darken_image, images))}


def score_greyscale(model: Model, images: Images, rng: Generator) -> Row:
    grey_images = (
        replace(x, image=cv2.cvtColor(x.image, cv2.COLOR_BGR2GRAY)) if x.image.ndim == 3 else x
        for x in images
    )
    return {'AP': protocol.compute_ap(model, grey_images)}


def score_label_noise(examples: Images, images: Images, rng: Generator) -> Row:
    """Train with every tenth box moved off its object, and count the outliers that are reported."""
    noisy_examples, corrupted_names, box_count = [], set(), 0
    for example in examples:
        labels = list(example.labels)
        for index, label in enumerate(labels):
            box_count += not label.ignore
            if not label.ignore and box_count % 10 == 5:
                size = np.multiply(label.box[2:], 0.7)
                corners = rng.random((20, 2)) * (example.image.shape[1::-1] - size)
                boxes = [Box(*corner, *size) for corner in corners]
                labels[index] = replace(label, box=boxes[compute_iou(boxes, label.box).argmin()])
                corrupted_names.add(example.name)
        noisy_examples.append(replace(example, labels=tuple(labels)))
    model = protocol.train_model(noisy_examples)
    outlier_names = set(model.classes[0].validation_report.outlier_examples)
    return {
        'AP': protocol.compute_ap(model, images),
        'corrupted_count': len(corrupted_names),
        'reported_count': len(outlier_names & corrupted_names),
        'false_report_count': len(outlier_names - corrupted_names),
    }


def score_rotated_examples(examples: Images, images: Images, rng: Generator, **settings) -> Row:
    """Train on randomly rotated images with axis-aligned boxes."""
    rotated_examples = []
    for example in examples:
        rotated, matrix, angle = rotate_randomly(example.image, rng)
        labels = []
        for label in example.labels:
            x, y, w, h = label.box
            box = OrientedBox(*matrix @ (x + w / 2, y + h / 2, 1), w, h, angle)
            labels.append(replace(label, box=box.upright()))
        rotated_examples.append(replace(example, image=rotated, labels=tuple(labels)))
    return {'AP': protocol.compute_ap(protocol.train_model(rotated_examples, **settings), images)}


TEST_CONDITIONS = {
    'rotation': score_rotation,
    'occlusion': score_occlusion,
    'motion_blur': score_motion_blur,
    'low_light': score_low_light,
    'greyscale': score_greyscale,
}
TRAINING_CONDITIONS = {'label_noise': score_label_noise, 'rotated_examples': score_rotated_examples}


def measure_robustness(options: Options) -> Rows:
    rows = {}
    for task in options.select_tasks(protocol.STUDY_TASKS):
        examples, images = protocol.read_split(task, 'train'), options.read_test_images(task)
        model = protocol.train_model(examples)
        rows[task] = {
            name: score(subject, images, protocol.create_rng())
            for subject, conditions in [(model, TEST_CONDITIONS), (examples, TRAINING_CONDITIONS)]
            for name, score in conditions.items()
        }
    return rows
