// An image on which up to four points are marked and dragged, with a magnifier beside the pointer.
import { fitCanvasToParent } from "/common/common.js";

export const POINT_COUNT = 4;
const MARKER_COLORS = ["#ffc24d", "#3fcf8e", "#6ea8ff", "#ff8ad8"];
const MAGNIFICATION = 4;
// In CSS pixels.
const MARGIN = 26;
const MARKER_RADIUS = 11;
const MARKER_HIT_RADIUS = 16;
const MAGNIFIER_RADIUS = 65;
const MAGNIFIER_OFFSET = 91;

export class PointPicker {
  // Each is [x, y], as fractions of the image's width and height.
  points = [];
  #canvas;
  #bitmap = null;
  #pointer = null;
  #draggedIndex = -1;

  constructor(canvas, onChange) {
    this.#canvas = canvas;
    canvas.onpointerdown = (event) => {
      if (!this.#bitmap) return;
      const isHit = ([x, y]) => Math.hypot(x - event.offsetX, y - event.offsetY) < MARKER_HIT_RADIUS;
      this.#draggedIndex = this.points.findIndex((point) => isHit(this.#toCanvasPoint(point)));
      if (this.#draggedIndex < 0 && this.points.length < POINT_COUNT) this.#draggedIndex = this.points.length;
      canvas.setPointerCapture(event.pointerId);
      this.#trackPointer(event);
      onChange();
    };
    canvas.onpointermove = (event) => this.#trackPointer(event);
    canvas.onlostpointercapture = () => (this.#draggedIndex = -1);
    canvas.onpointerleave = () => {
      this.#pointer = null;
      this.#draw();
    };
    new ResizeObserver(() => this.#draw()).observe(canvas.parentElement);
  }

  get hasImage() {
    return this.#bitmap !== null;
  }

  setImage(bitmap, points = []) {
    this.#bitmap?.close();
    this.#bitmap = bitmap;
    this.setPoints(points);
  }

  setPoints(points) {
    this.points = [...points];
    this.#draw();
  }

  #trackPointer(event) {
    if (!this.#bitmap) return;
    const [left, top, width, height] = this.#getImageBox();
    this.#pointer = [(event.offsetX - left) / width, (event.offsetY - top) / height];
    if (this.#draggedIndex >= 0) this.points[this.#draggedIndex] = this.#pointer;
    this.#draw();
  }

  #getImageBox() {
    const { clientWidth, clientHeight } = this.#canvas;
    const { width, height } = this.#bitmap;
    const scale = Math.min((clientWidth - 2 * MARGIN) / width, (clientHeight - 2 * MARGIN) / height);
    return [(clientWidth - width * scale) / 2, (clientHeight - height * scale) / 2, width * scale, height * scale];
  }

  #toCanvasPoint([x, y]) {
    const [left, top, width, height] = this.#getImageBox();
    return [left + x * width, top + y * height];
  }

  #draw() {
    fitCanvasToParent(this.#canvas);
    const context = this.#canvas.getContext("2d");
    context.reset();
    if (!this.#bitmap) return;
    context.scale(devicePixelRatio, devicePixelRatio);
    context.imageSmoothingQuality = "medium";
    context.drawImage(this.#bitmap, ...this.#getImageBox());
    Object.assign(context, { font: "bold 13px system-ui, sans-serif", textAlign: "center", textBaseline: "middle" });
    for (const [index, point] of this.points.entries()) {
      const [x, y] = this.#toCanvasPoint(point);
      context.beginPath();
      context.arc(x, y, MARKER_RADIUS, 0, 2 * Math.PI);
      Object.assign(context, { fillStyle: MARKER_COLORS[index], strokeStyle: "#000" });
      context.fill();
      context.stroke();
      context.fillStyle = "#000";
      context.fillText(index + 1, x, y + 1);
    }
    if (this.#pointer) this.#drawMagnifier(context);
  }

  #drawMagnifier(context) {
    const [x, y] = this.#toCanvasPoint(this.#pointer);
    const [left, top, width, height] = this.#getImageBox();
    const offsetInward = (position, length) => position + (position < length / 2 ? 1 : -1) * MAGNIFIER_OFFSET;
    context.translate(offsetInward(x, this.#canvas.clientWidth), offsetInward(y, this.#canvas.clientHeight));
    context.beginPath();
    context.arc(0, 0, MAGNIFIER_RADIUS, 0, 2 * Math.PI);
    context.fillStyle = "#000";
    context.fill();
    context.clip();
    context.drawImage(this.#bitmap, ...[left - x, top - y, width, height].map((number) => number * MAGNIFICATION));
    context.strokeStyle = "#ff4d63";
    context.stroke();
    context.stroke(new Path2D("M-14 0h28M0 -14v28"));
  }
}
