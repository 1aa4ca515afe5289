// The large view of one pair: flicker, wipe and difference, with zoom and pan.
import { clamp, fitCanvasToParent, getElement } from "/common/common.js";
import { ErrorMap, drawFaultBox } from "./error_map.js";
import { drawPatch } from "./pair.js";
import { clampViewport, computeFitZoom, getInitialViewport } from "./viewport.js";

const MODES = {
  flicker: { layers: ["photo", "toned"], legend: "Flicker: misaligned edges jump (tones are matched)" },
  wipe: { layers: ["photo", "gt"], legend: "Photo  |  Ground truth" },
  difference: { layers: ["difference"], legend: "Difference: orange opposite blue is a shift" },
  photo: { layers: ["photo", "gt"], legend: "Photo" },
  gt: { layers: ["gt", "photo"], legend: "Ground truth" },
};
const FLICKER_MILLISECONDS = 400;
const CACHE_WARMING_DELAY_MILLISECONDS = 700;
const MAX_ZOOM = 32;
const WHEEL_DELTA_PER_OCTAVE = 300;
const DIVIDER_HIT_RADIUS = 18; // In CSS pixels.

export class Viewer {
  canvas = getElement("view");
  mode = matchMedia("(prefers-reduced-motion: reduce)").matches ? "wipe" : "flicker";
  pair = null;
  #viewport;
  #context = this.canvas.getContext("2d", { alpha: false });
  #errorMap = new ErrorMap((x, y) => this.#setViewport({ x, y }));
  #onError;
  #dividerFraction = 0.5;
  #isSecondLayerShown = false;
  #isLoadingDetail = false;
  #flickerTimer;

  // `onError(error)` receives a failure to load the region that a zoom, a pan or a change of mode needs.
  constructor(onError) {
    this.#onError = onError;
    new ResizeObserver(() => this.resize()).observe(this.canvas.parentElement);
    this.canvas.addEventListener("pointerdown", (event) => this.#startDrag(event));
    this.canvas.addEventListener("pointermove", (event) => {
      this.canvas.style.cursor = this.#isOverDivider(event) ? "ew-resize" : "";
    });
    this.canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      const factor = 2 ** (-event.deltaY / WHEEL_DELTA_PER_OCTAVE);
      this.#zoomBy(factor, event.offsetX * devicePixelRatio, event.offsetY * devicePixelRatio);
    });
  }

  get layers() {
    return MODES[this.mode].layers;
  }

  resize() {
    if (!this.canvas.parentElement.checkVisibility()) return;
    fitCanvasToParent(this.canvas);
    this.#setViewport({});
  }

  // `pair` is from `PairCache.loadPair`, or null for an empty view.
  showPair(pair) {
    if (pair && pair !== this.pair) {
      this.#viewport = getInitialViewport(pair.row, this.canvas);
      setTimeout(() => pair === this.pair && pair.warmServerCache(), CACHE_WARMING_DELAY_MILLISECONDS);
    }
    this.pair = pair;
    this.#errorMap.setPair(pair);
    this.canvas.hidden = !pair;
    this.setMode(this.mode);
  }

  setMode(mode) {
    const hasPair = Boolean(this.pair?.row.has_pair);
    this.mode = mode;
    this.#isSecondLayerShown = false;
    clearInterval(this.#flickerTimer);
    if (mode === "flicker" && hasPair) {
      this.#flickerTimer = setInterval(() => {
        this.#isSecondLayerShown = !this.#isSecondLayerShown;
        this.#draw();
      }, FLICKER_MILLISECONDS);
    }
    for (const button of document.querySelectorAll("[data-event=setMode]")) {
      Object.assign(button, { ariaPressed: button.dataset.argument === mode, disabled: !hasPair });
    }
    getElement("legend").textContent = hasPair ? MODES[mode].legend : "The full photo: it has no pair";
    getElement("legend").hidden = getElement("tools").hidden = !this.pair;
    this.#setViewport({});
  }

  // Zooms to the next power of two, at which all pixels are drawn the same size. `direction` is 1 or -1.
  stepZoom(direction) {
    if (!this.pair) return;
    const exponent = direction * (Math.floor(direction * Math.log2(this.#viewport.zoom)) + 1);
    this.#zoomBy(2 ** exponent / this.#viewport.zoom);
  }

  zoomToFit() {
    if (this.pair) this.#setViewport({ zoom: computeFitZoom(this.pair.row, this.canvas) });
  }

  showMaxError() {
    if (!this.pair) return;
    const [x, y] = this.pair.row.max_error_point;
    this.#setViewport({ x, y, zoom: 1 });
  }

  // The offsets are in device pixels.
  panBy(offsetX, offsetY) {
    if (!this.pair) return;
    const { x, y, zoom } = this.#viewport;
    this.#setViewport({ x: x + offsetX / zoom, y: y + offsetY / zoom });
  }

  // Keeps the canvas point (`anchorX`, `anchorY`) fixed.
  #zoomBy(factor, anchorX = this.canvas.width / 2, anchorY = this.canvas.height / 2) {
    if (!this.pair) return;
    const { width, height } = this.canvas;
    const { x, y, zoom: oldZoom } = this.#viewport;
    const zoom = clamp(oldZoom * factor, Math.min(1, computeFitZoom(this.pair.row, this.canvas)), MAX_ZOOM);
    const shift = 1 / oldZoom - 1 / zoom;
    this.#setViewport({ zoom, x: x + (anchorX - width / 2) * shift, y: y + (anchorY - height / 2) * shift });
  }

  #isOverDivider(event) {
    const distance = Math.abs(event.offsetX - this.#dividerFraction * this.canvas.clientWidth);
    return this.mode === "wipe" && distance < DIVIDER_HIT_RADIUS;
  }

  #startDrag(downEvent) {
    const { canvas } = this;
    const isMovingDivider = this.#isOverDivider(downEvent);
    let previousEvent = downEvent;
    canvas.setPointerCapture(downEvent.pointerId);
    canvas.onlostpointercapture = () => (canvas.onpointermove = null);
    canvas.onpointermove = (event) => {
      if (isMovingDivider) {
        this.#dividerFraction = clamp(event.offsetX / canvas.clientWidth, 0, 1);
        this.#draw();
      } else {
        const offsetX = (previousEvent.clientX - event.clientX) * devicePixelRatio;
        this.panBy(offsetX, (previousEvent.clientY - event.clientY) * devicePixelRatio);
      }
      previousEvent = event;
    };
  }

  #setViewport(changes) {
    if (!this.pair) return;
    this.#viewport = clampViewport({ ...this.#viewport, ...changes }, this.pair.row, this.canvas);
    getElement("zoom").textContent = `${Math.round(this.#viewport.zoom * 100)}%`;
    this.#errorMap.draw(this.#viewport, this.canvas);
    this.#draw();
    this.#loadVisibleDetail();
  }

  // One request at a time, always for the current viewport.
  async #loadVisibleDetail() {
    if (this.#isLoadingDetail) return;
    this.#isLoadingDetail = true;
    try {
      while (this.pair && !this.pair.hasDetail(this.layers, this.#viewport, this.canvas)) {
        await this.pair.loadDetail(this.layers, this.#viewport, this.canvas);
        this.#draw();
      }
    } catch (error) {
      this.#onError(error);
    }
    this.#isLoadingDetail = false;
  }

  #draw() {
    if (!this.pair) return;
    const { width, height } = this.canvas;
    const context = this.#context;
    const layers = this.pair.getAvailableLayers(this.layers);
    context.fillStyle = "#0e1013";
    context.fillRect(0, 0, width, height);
    this.#drawLayer(layers.at(this.#isSecondLayerShown ? -1 : 0), 0);
    if (this.mode !== "wipe" || !this.pair.row.has_pair) return;

    const dividerX = Math.round(this.#dividerFraction * width);
    this.#drawLayer(layers[1], dividerX);
    const divider = new Path2D();
    divider.rect(dividerX, -2, 1, height + 4);
    divider.roundRect(dividerX - 4 * devicePixelRatio, height / 4, 8 * devicePixelRatio, 44 * devicePixelRatio, 8);
    Object.assign(context, { fillStyle: "#fff", strokeStyle: "#0008", lineWidth: 2 });
    context.stroke(divider);
    context.fill(divider);
  }

  // Draws `layer` on the part of the canvas to the right of `left`.
  #drawLayer(layer, left) {
    const { pair, canvas } = this;
    const { x, y, zoom } = this.#viewport;
    const context = this.#context;
    context.save();
    context.beginPath();
    context.rect(left, 0, canvas.width, canvas.height);
    context.clip();
    context.translate(Math.round(canvas.width / 2 - x * zoom), Math.round(canvas.height / 2 - y * zoom));
    context.scale(zoom, zoom);
    if (!pair.hasDetail(this.layers, this.#viewport, canvas)) {
      drawPatch(context, pair.overview, pair.overview.layers.includes(layer) ? layer : "toned");
    }
    context.imageSmoothingEnabled = zoom < 1;
    drawPatch(context, pair.detail, layer);
    drawFaultBox(context, pair.row, devicePixelRatio / zoom);
    context.restore();
  }
}
