// A viewport is { x, y, zoom }: the point of the pair at the canvas's center, and device pixels per pair pixel.
// A region is { level, x, y, width, height }, in the pixels of the pair downscaled by 2 ** level.
// `row` and `canvas` are anything with a width and a height.
import { clamp } from "/common/common.js";

export const computeFitZoom = (row, canvas) => Math.min(canvas.width / row.width, canvas.height / row.height);

// Keeps the canvas inside the pair, or centers the pair along an axis on which it is smaller.
export function clampViewport({ x, y, zoom }, row, canvas) {
  function clampCenter(center, pairLength, canvasLength) {
    const halfLength = canvasLength / 2 / zoom;
    return pairLength <= 2 * halfLength ? pairLength / 2 : clamp(center, halfLength, pairLength - halfLength);
  }
  return { zoom, x: clampCenter(x, row.width, canvas.width), y: clampCenter(y, row.height, canvas.height) };
}

export function getInitialViewport(row, canvas) {
  const [x, y] = row.initial_center;
  return clampViewport({ x, y, zoom: row.has_pair ? 1 : computeFitZoom(row, canvas) }, row, canvas);
}

export function getVisibleRegion(viewport, row, canvas) {
  const level = Math.max(0, Math.floor(-Math.log2(viewport.zoom)));
  function getSpan(center, pairLength, canvasLength) {
    const halfLength = canvasLength / 2 / viewport.zoom;
    const start = Math.floor(Math.max(0, center - halfLength) / 2 ** level);
    return [start, Math.ceil(Math.min(pairLength, center + halfLength) / 2 ** level) - start];
  }
  const [x, width] = getSpan(viewport.x, row.width, canvas.width);
  const [y, height] = getSpan(viewport.y, row.height, canvas.height);
  return { level, x, y, width, height };
}

export const containsRegion = (outer, inner) =>
  outer.level === inner.level &&
  outer.x <= inner.x &&
  outer.y <= inner.y &&
  outer.x + outer.width >= inner.x + inner.width &&
  outer.y + outer.height >= inner.y + inner.height;
