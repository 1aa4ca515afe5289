// The pair's overview under a heat map of its error, with the fault, the largest error and the viewport marked.
import { fitCanvasToParent, getElement } from "/common/common.js";
import { drawPatch } from "./pair.js";
import { computeFitZoom } from "./viewport.js";

// The RGBA colors of 0, 1 and 2 px of error, as in the legend in review.css.
const COLOR_STOPS = [[40, 120, 255, 85], [255, 210, 60, 135], [255, 50, 70, 185]];
const UNMEASURABLE_COLOR = [14, 16, 19, 190];

function getErrorColor(errorPx) {
  if (errorPx === null) return UNMEASURABLE_COLOR;
  const lowIndex = errorPx < 1 ? 0 : 1;
  const fraction = Math.min(errorPx - lowIndex, 1);
  return COLOR_STOPS[lowIndex].map((low, channel) => low + (COLOR_STOPS[lowIndex + 1][channel] - low) * fraction);
}

// `cssPixel` is the length of a CSS pixel in the context's coordinates.
export function drawFaultBox(context, row, cssPixel) {
  if (!row.fault_box) return;
  const [x, y, width, height] = row.fault_box;
  for (const [strokeStyle, lineWidth] of [["#000a", 4 * cssPixel], ["#ff4d63", 2 * cssPixel]]) {
    Object.assign(context, { strokeStyle, lineWidth });
    context.strokeRect(x - 2 * cssPixel, y - 2 * cssPixel, width + 4 * cssPixel, height + 4 * cssPixel);
  }
}

export class ErrorMap {
  #canvas = getElement("map");
  #heatMap = document.createElement("canvas");
  #pair;
  #pairToCanvas;

  // `onSelectPoint(x, y)` receives a clicked point in pair pixels.
  constructor(onSelectPoint) {
    this.#canvas.onpointerdown = this.#canvas.onpointermove = (event) => {
      if (!event.buttons) return;
      const point = new DOMPoint(event.offsetX * devicePixelRatio, event.offsetY * devicePixelRatio);
      const { x, y } = point.matrixTransform(this.#pairToCanvas.inverse());
      onSelectPoint(x, y);
    };
  }

  setPair(pair) {
    this.#pair = pair;
    const errors = pair?.row.error_map ?? [];
    getElement("map-figure").hidden = !pair;
    getElement("map-legend").hidden = !errors.length;
    if (!errors.length) return;
    Object.assign(this.#heatMap, { width: errors[0].length, height: errors.length });
    const pixels = new ImageData(new Uint8ClampedArray(errors.flat().flatMap(getErrorColor)), errors[0].length);
    this.#heatMap.getContext("2d").putImageData(pixels, 0, 0);
  }

  draw(viewport, viewerCanvas) {
    const canvas = this.#canvas;
    const { row, overview } = this.#pair;
    fitCanvasToParent(canvas);
    const context = canvas.getContext("2d");
    const zoom = computeFitZoom(row, canvas);
    const cssPixel = devicePixelRatio / zoom;
    context.reset();
    context.translate((canvas.width - row.width * zoom) / 2, (canvas.height - row.height * zoom) / 2);
    context.scale(zoom, zoom);
    this.#pairToCanvas = context.getTransform();
    context.rect(0, 0, row.width, row.height);
    context.clip();
    context.imageSmoothingQuality = "medium";
    drawPatch(context, overview, "photo");
    context.imageSmoothingEnabled = false;
    if (row.error_map.length) context.drawImage(this.#heatMap, 0, 0, row.width, row.height);
    drawFaultBox(context, row, cssPixel);

    const [width, height] = [viewerCanvas.width / viewport.zoom, viewerCanvas.height / viewport.zoom];
    context.beginPath();
    if (row.error_map.length) context.arc(...row.max_error_point, 5 * cssPixel, 0, 2 * Math.PI);
    context.rect(viewport.x - width / 2, viewport.y - height / 2, width, height);
    Object.assign(context, { strokeStyle: "#fff", lineWidth: 1.5 * cssPixel });
    context.stroke();
  }
}
