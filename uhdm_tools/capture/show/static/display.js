// The monitor: each source centered on black at one source pixel per device pixel, with the next ones preloaded.
import { fitCanvasToParent, getElement, measureDeviceSize, waitForPaint } from "/common/common.js";
import { getBitmap } from "/common/http.js";
import { drawTestPattern } from "./test_pattern.js";

const STATUS_UNDISPLAYABLE = 422;

export class Display {
  #canvas = getElement("screen").firstChild;
  #context = this.#canvas.getContext("2d", { alpha: false });
  #bitmapsBySource = new Map();

  // [width, height] of the canvas, in device pixels.
  get size() {
    return [this.#canvas.width, this.#canvas.height];
  }

  // [width, height] of the monitor, in device pixels.
  get resolution() {
    if (document.fullscreenElement) return this.size;
    return [screen.width, screen.height].map((length) => Math.round(length * devicePixelRatio));
  }

  get needsFullScreen() {
    return document.fullscreenEnabled && !document.fullscreenElement;
  }

  get needsResize() {
    return String(measureDeviceSize(this.#canvas.parentElement)) !== String(this.size);
  }

  get isPixelExact() {
    return !this.needsFullScreen && !this.needsResize;
  }

  resize() {
    if (this.needsResize) this.preloadSources([]);
    fitCanvasToParent(this.#canvas);
  }

  // Resolves to the source's bitmap, fitted to the canvas, or to null if the server skips that source.
  loadSource(source) {
    if (!this.#bitmapsBySource.has(source)) {
      const [width, height] = this.size;
      const request = getBitmap("/api/image", { source, width, height }).catch((error) => {
        this.#bitmapsBySource.delete(source);
        if (error.status === STATUS_UNDISPLAYABLE) return null;
        throw error;
      });
      this.#bitmapsBySource.set(source, request);
    }
    return this.#bitmapsBySource.get(source);
  }

  // Loads `sources` and evicts all others. An error is reported when that source is loaded for display.
  preloadSources(sources) {
    for (const source of this.#bitmapsBySource.keys()) {
      if (!sources.includes(source)) this.#bitmapsBySource.delete(source);
    }
    for (const source of sources) this.loadSource(source).catch(() => {});
  }

  clear() {
    this.#context.fillStyle = "#000";
    this.#context.fillRect(0, 0, ...this.size);
  }

  showTestPattern() {
    drawTestPattern(this.#context);
  }

  // Resolves once the frame that contains `bitmap` has been painted.
  showBitmap(bitmap) {
    const [width, height] = this.size;
    this.clear();
    this.#context.drawImage(bitmap, (width - bitmap.width) >> 1, (height - bitmap.height) >> 1);
    return waitForPaint();
  }
}
