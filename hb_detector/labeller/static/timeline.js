// The frame markers above the scrubber.

import { $ } from './dom.js';
import { store } from './labels.js';
import { listUncertainFrames } from './navigation.js';
import { source } from './server.js';
import { subscribe, view } from './state.js';

const MAX_UNCERTAIN_MARKERS = 10;

function drawTimeline() {
  const canvas = $('marks');
  Object.assign(canvas, { width: canvas.clientWidth * devicePixelRatio, height: 18 });
  const context = canvas.getContext('2d');
  const frameWidth = canvas.width / Math.max(source.frame_count - 1, 1);
  const drawMarkers = (colourName, positions, top, height, width = 3 * devicePixelRatio) => {
    context.fillStyle = getComputedStyle(canvas).getPropertyValue(`--${colourName}`);
    for (const position of positions) context.fillRect((position - 1) * frameWidth - width / 2, top, width, height);
  };
  const listFrames = (...statuses) => [...store.frames.keys()].filter((position) => statuses.includes(store.getFrameStatus(position)));
  drawMarkers('tracked', store.trackedFrames, 15, 3, frameWidth + 1);
  drawMarkers('automatic', listFrames('automatic'), 6, 8);
  drawMarkers('confirmed', listFrames('checked', 'empty'), 5, 9, 5 * devicePixelRatio);
  drawMarkers('review', view.review.frames, 0, 4);
  drawMarkers('uncertain', listUncertainFrames().slice(0, MAX_UNCERTAIN_MARKERS), 0, 4, 5 * devicePixelRatio);
}

subscribe('labels', drawTimeline);
window.addEventListener('resize', drawTimeline);
