// Boxes, as [x, y, w, h] in image pixels.

import { clamp } from './dom.js';
import { source } from './server.js';

export function computeIou([x1, y1, w1, h1], [x2, y2, w2, h2]) {
  const width = Math.max(Math.min(x1 + w1, x2 + w2) - Math.max(x1, x2), 0);
  const height = Math.max(Math.min(y1 + h1, y2 + h2) - Math.max(y1, y2), 0);
  return (width * height) / (w1 * h1 + w2 * h2 - width * height);
}

// `getEdges` returns a box's two coordinates on an axis. The result is clipped to the image.
function buildBox(imageSize, getEdges) {
  const [[x, w], [y, h]] = [0, 1].map((axis) => {
    const [min, max] = getEdges(axis).map((edge) => clamp(edge, 0, imageSize[axis])).sort((a, b) => a - b);
    return [min, max - min];
  });
  return [x, y, w, h].map((value) => Math.round(value * 10) / 10);
}

export function moveBox(box, offset, imageSize) {
  return buildBox(imageSize, (axis) => {
    const [start, length] = [box[axis], box[axis + 2]];
    const newStart = clamp(start + offset[axis], Math.min(start, 0), Math.max(start, imageSize[axis] - length));
    return [newStart, newStart + length];
  });
}

// `anchor` selects the edge that moves on each axis: 0 is the first, 1 the second and 0.5 neither.
export function resizeBox(box, anchor, offset, imageSize) {
  return buildBox(imageSize, (axis) => (
    [box[axis], box[axis] + box[axis + 2]].map((edge, index) => edge + (index === anchor[axis] ? offset[axis] : 0))
  ));
}

export const clipBox = (box, imageSize) => moveBox(box, [0, 0], imageSize);

// Return why training would skip a box, or ''.
export function findBoxProblem([, , width, height], isIgnored) {
  const [shortSide, longSide] = [Math.min(width, height), Math.max(width, height)];
  if (shortSide < source.min_box_side) return `each side must be at least ${source.min_box_side} pixels`;
  const isTooThin = !isIgnored && longSide > source.max_aspect_ratio * shortSide;
  return isTooThin ? `its aspect ratio must be at most ${source.max_aspect_ratio}` : '';
}
