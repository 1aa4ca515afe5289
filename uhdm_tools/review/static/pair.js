// A pair in the browser: its row, a small overview, and the visible region at the resolution that it needs.
import { clamp, waitForPaint } from "/common/common.js";
import { getBitmap, getJson } from "/common/http.js";
import { containsRegion, getInitialViewport, getVisibleRegion } from "./viewport.js";

const MIN_OVERVIEW_SIZE = 320;
const PREFETCH_BYTES = 256e6;
const BYTES_PER_CANVAS_PIXEL = 8; // Two RGBA layers.
const MIN_PREFETCH_COUNT = 2;
const MAX_PREFETCH_COUNT = 16;
const PREFETCH_CONCURRENCY = navigator.hardwareConcurrency > 4 ? 2 : 1; // The server decodes a pair on two cores.

// `patch` is a region with `layers`, and a `bitmap` in which they are stacked vertically.
export function drawPatch(context, patch, layer) {
  const layerIndex = patch.layers.indexOf(layer);
  const { x, y, width, height } = patch;
  const destination = [x, y, width, height].map((number) => number * 2 ** patch.level);
  if (layerIndex >= 0) context.drawImage(patch.bitmap, 0, layerIndex * height, width, height, ...destination);
}

class Pair {
  overview;
  detail;

  constructor(row) {
    this.row = row;
  }

  static async load(id, layers, canvas) {
    const pair = new Pair(await getJson(`/api/rows/${id}`));
    const zoom = Math.min(1, MIN_OVERVIEW_SIZE / Math.max(pair.row.width, pair.row.height));
    const fullFrame = getVisibleRegion({ x: 0, y: 0, zoom }, pair.row, { width: Infinity, height: Infinity });
    [pair.overview] = await Promise.all([
      pair.#fetchPatch(["photo", "toned"], fullFrame),
      pair.loadDetail(layers, getInitialViewport(pair.row, canvas), canvas),
    ]);
    return pair;
  }

  getAvailableLayers(layers) {
    return this.row.has_pair ? layers : ["photo"];
  }

  hasDetail(layers, viewport, canvas) {
    const { detail } = this;
    if (!detail || !this.getAvailableLayers(layers).every((layer) => detail.layers.includes(layer))) return false;
    return containsRegion(detail, getVisibleRegion(viewport, this.row, canvas));
  }

  async loadDetail(layers, viewport, canvas) {
    if (this.hasDetail(layers, viewport, canvas)) return;
    const detail = await this.#fetchPatch(layers, getVisibleRegion(viewport, this.row, canvas));
    this.detail?.bitmap.close();
    this.detail = detail;
  }

  // Prefetching evicts this pair from the server's cache. This restores it, ready for a zoom or a pan.
  warmServerCache() {
    getJson(`/api/rows/${this.row.id}`).catch(() => {});
  }

  close() {
    this.overview.bitmap.close();
    this.detail.bitmap.close();
  }

  async #fetchPatch(requestedLayers, region) {
    const layers = this.getAvailableLayers(requestedLayers);
    return { ...region, layers, bitmap: await getBitmap(`/api/rows/${this.row.id}/region`, { layers, ...region }) };
  }
}

// The pairs around the cursor. They are loaded few at a time, so that an answer never waits behind them.
export class PairCache {
  #viewer;
  #requestsByImageKey = new Map();
  #pendingEntries = [];
  #workerCount = 0;

  constructor(viewer) {
    this.#viewer = viewer;
  }

  // Resolves to the pair, ready for the viewer's current size and mode. A failure is not cached.
  async loadPair({ id, imageKey }) {
    const { layers, canvas } = this.#viewer;
    if (!this.#requestsByImageKey.has(imageKey)) {
      const request = Pair.load(id, layers, canvas);
      this.#requestsByImageKey.set(imageKey, request);
      request.catch(() => this.#requestsByImageKey.delete(imageKey));
    }
    const pair = await this.#requestsByImageKey.get(imageKey);
    if (pair !== this.#viewer.pair) await pair.loadDetail(layers, getInitialViewport(pair.row, canvas), canvas);
    return pair;
  }

  prefetchAround(entries, index) {
    const { width, height } = this.#viewer.canvas;
    const affordableCount = Math.floor(PREFETCH_BYTES / (BYTES_PER_CANVAS_PIXEL * width * height));
    const count = clamp(affordableCount, MIN_PREFETCH_COUNT, MAX_PREFETCH_COUNT);
    this.#retainOnly([...entries.slice(index, index + 1 + count), ...entries.slice(Math.max(0, index - 1), index)]);
    waitForPaint().then(() => this.#startWorker()); // The current pair's frame must not wait for the processor.
  }

  clear() {
    this.#viewer.showPair(null);
    this.#retainOnly([]);
  }

  #retainOnly(entries) {
    this.#pendingEntries = entries;
    const retainedKeys = new Set(entries.map((entry) => entry.imageKey));
    for (const [imageKey, request] of this.#requestsByImageKey) {
      if (retainedKeys.has(imageKey)) continue;
      this.#requestsByImageKey.delete(imageKey);
      request.then((pair) => pair.close(), () => {});
    }
  }

  async #startWorker() {
    if (this.#workerCount === PREFETCH_CONCURRENCY) return;
    this.#workerCount += 1;
    this.#startWorker();
    // An error is reported when that pair is loaded for display.
    while (this.#pendingEntries.length) await this.loadPair(this.#pendingEntries.shift()).catch(() => {});
    this.#workerCount -= 1;
  }
}
