"""Draw a model's parts over the mean of its examples, after the figures of the two papers."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from hb_detector.bundles.class_model import ViewDiagram
from hb_detector.core.arrays import convert_to_bgr
from hb_detector.core.boxes import Array, OrientedBox
from hb_detector.drawing import detections as drawing
from hb_detector.drawing.detections import BACKGROUND_COLOUR, FONT, TEXT_COLOUR, make_montage
from hb_detector.hierarchy.class_model import HierarchyModel
from hb_detector.hierarchy.tree import transform_boxes
from hb_detector.model.model import Model

TILE_SIDE, THUMBNAIL_SIDE, GAP = 340, 84, 16  # pixels
COLUMN_COUNT = 4
MAX_DRAWN_CLASSES = 200
GREY, TILE_COLOUR = (110, 110, 110), (238, 238, 238)
BUNDLES_LEGEND = (
    "Each part is drawn at its mean position, over the mean of the view's examples.",
    'The two thick parts are the reference pair, from which the others are located.',
)
HIERARCHY_LEGEND = (
    "Left: the object's box and its parts, over the mean of the aligned examples.",
    "Right: the most frequent feature classes, at their scales and in their parts' colours.",
)


def draw_model(model: Model) -> Array:
    """Return one BGR image of every view of every class."""
    blocks: list[Array] = []
    legend: list[str] = []
    for class_model in model.classes:
        if isinstance(class_model, HierarchyModel):
            tiles = _draw_hierarchy(class_model)
            legend += HIERARCHY_LEGEND
        else:
            tiles = list(map(_draw_view, class_model.build_diagrams()))
            legend += BUNDLES_LEGEND
        title = _render_text(class_model.label, 0.8, TEXT_COLOUR)
        blocks += [title, make_montage(tiles, COLUMN_COUNT, GAP)]
    blocks.append(make_montage([_render_text(line) for line in dict.fromkeys(legend)], 1, 0))
    page = make_montage(blocks, 1, GAP // 2)
    return cv2.copyMakeBorder(page, *[GAP] * 4, cv2.BORDER_CONSTANT, value=BACKGROUND_COLOUR)


def _draw_view(diagram: ViewDiagram) -> Array:
    title = f'view {diagram.view}' + (', mirrored' if diagram.is_mirrored else '')
    counts = f'parts: {len(diagram.parts)}', f'examples: {diagram.example_count}'
    lines = [_render_text(title, 0.55, TEXT_COLOUR), *map(_render_text, counts)]
    thumbnail, _, _ = _letterbox_image(diagram.mean_image, THUMBNAIL_SIDE)
    footer = make_montage([thumbnail, make_montage(lines, 1, 0)], 2, GAP // 2)
    tile = _draw_parts(diagram.mean_image, diagram.parts, diagram.reference_pair)
    return make_montage([tile, footer], 1, GAP // 4)


def _draw_hierarchy(model: HierarchyModel) -> list[Array]:
    blank_image = np.full(np.rint(1.3 * model.box[:1:-1]).astype(int), 200, np.uint8)
    tree = model.tree
    image = convert_to_bgr(blank_image if model.mean_image is None else model.mean_image)
    (box_x, box_y, w, h), cx, cy = model.box, image.shape[1] / 2, image.shape[0] / 2
    instance = tree.make_mean_instance(np.array([cx - box_x, cy - box_y, 0]))
    class_tile, scale, (left, top) = _letterbox_image(image, TILE_SIDE)
    for k in np.argsort(-tree.presence_probabilities)[:MAX_DRAWN_CLASSES]:
        x, y, log_scale = tree.mean_positions[k] + instance[-1]
        centre = round(scale * x + left), round(scale * y + top)
        radius = round(scale * 2 * math.exp(min(log_scale, 6)))
        colour = drawing.get_part_colour(int(tree.parent_indices[k]))
        cv2.circle(class_tile, centre, radius, colour, 1, cv2.LINE_AA)
    drawing.draw_box(image, OrientedBox(cx, cy, w, h, 0), BACKGROUND_COLOUR, 1)
    boxes = [OrientedBox._make((*b, 0)) for b in transform_boxes(instance[:-1], tree.part_boxes)]
    panels = (
        (_draw_parts(image, boxes), f'parts: {len(boxes)}'),
        (class_tile, f'feature classes: {len(tree.presence_probabilities)}'),
    )
    return [make_montage([tile, _render_text(caption)], 1, GAP // 4) for tile, caption in panels]


def _draw_parts(image: Array, boxes: Sequence[OrientedBox], thick: Sequence[int] = ()) -> Array:
    canvas, scale, (left, top) = _letterbox_image(image, TILE_SIDE)
    parts = [
        OrientedBox(left + scale * cx, top + scale * cy, scale * w, scale * h, angle)
        for cx, cy, w, h, angle in boxes
    ]
    for i in sorted(range(len(parts)), key=lambda i: i in thick):
        drawing.draw_box(canvas, parts[i], drawing.get_part_colour(i), 5 if i in thick else 2)
    for i, part in enumerate(parts):
        x, y = round(part.cx), round(part.cy)
        cv2.circle(canvas, (x, y), 9, drawing.get_part_colour(i), cv2.FILLED, cv2.LINE_AA)
        cv2.circle(canvas, (x, y), 7, BACKGROUND_COLOUR, cv2.FILLED, cv2.LINE_AA)
        (width, height), _ = cv2.getTextSize(str(i), FONT, 0.33, 1)
        origin = x - width // 2, y + height // 2 - 1
        cv2.putText(canvas, str(i), origin, FONT, 0.33, TEXT_COLOUR, 1, cv2.LINE_AA)
    return canvas


def _letterbox_image(image: Array, side: int) -> tuple[Array, float, tuple[int, int]]:
    """Return a square canvas with `image` centred, its scale and its top left corner."""
    scale = side / max(image.shape[:2])
    height, width = (max(1, round(scale * length)) for length in image.shape[:2])
    left, top = (side - width) // 2, (side - height) // 2
    canvas = np.full((side, side, 3), TILE_COLOUR, np.uint8)
    canvas[top : top + height, left : left + width] = cv2.resize(image, (width, height))
    return canvas, scale, (left, top)


def _render_text(text: str, scale: float = 0.45, colour: drawing.Colour = GREY) -> Array:
    (width, _), _ = cv2.getTextSize(text, FONT, scale, 1)
    canvas = np.full((round(40 * scale), width + 2, 3), BACKGROUND_COLOUR, np.uint8)
    cv2.putText(canvas, text, (0, round(29 * scale)), FONT, scale, colour, 1, cv2.LINE_AA)
    return canvas
