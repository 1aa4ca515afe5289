// The test pattern, in device pixels: one-pixel gratings, a gray ramp, color bars and corner marks.

const UNIT_SQUARE = [[0, 0], [1, 0], [0, 1], [1, 1]];
const GRAY_STEPS = Array.from({ length: 18 }, (_, index) => `rgb(${15 * index} ${15 * index} ${15 * index})`);
const COLOR_BARS = ["#fff", "#ff0", "#0ff", "#0f0", "#f0f", "#f00", "#00f", "#000"];

function createGrating(context, isWhite) {
  const tile = new OffscreenCanvas(2, 2);
  const tileContext = tile.getContext("2d");
  for (const [x, y] of UNIT_SQUARE) {
    tileContext.fillStyle = isWhite(x, y) ? "#fff" : "#000";
    tileContext.fillRect(x, y, 1, 1);
  }
  return context.createPattern(tile, "repeat");
}

export function drawTestPattern(context) {
  const { width, height } = context.canvas;
  const margin = Math.round(height / 24);
  const barHeight = 2 * margin;
  const innerWidth = width - 2 * margin;

  function fillBox(style, ...box) {
    context.fillStyle = style;
    context.fillRect(...box.map(Math.round));
  }

  function fillBars(styles, top) {
    const getLeftEdge = (index) => Math.round(margin + (innerWidth * index) / styles.length);
    for (const [index, style] of styles.entries()) {
      fillBox(style, getLeftEdge(index), top, getLeftEdge(index + 1) - getLeftEdge(index), barHeight);
    }
  }

  fillBox("#808080", 0, 0, width, height);
  fillBars(GRAY_STEPS, margin);
  fillBars(COLOR_BARS, height - margin - barHeight);

  const panelTop = barHeight + 2 * margin;
  const panelHeight = height - 2 * panelTop;
  const gratingWidth = innerWidth / 5;
  fillBox(createGrating(context, (x) => x), margin, panelTop, gratingWidth, panelHeight);
  fillBox(createGrating(context, (_, y) => y), width - margin - gratingWidth, panelTop, gratingWidth, panelHeight);
  // Uniform white shows moiré best.
  fillBox("#fff", 2 * margin + gratingWidth, panelTop, 3 * gratingWidth - 2 * margin, panelHeight);

  const markLength = Math.round(0.8 * margin);
  const markThickness = Math.max(2, Math.round(margin / 8));
  for (const [x, y] of UNIT_SQUARE) {
    fillBox("#ff0", x * (width - markLength), y * (height - markThickness), markLength, markThickness);
    fillBox("#ff0", x * (width - markThickness), y * (height - markLength), markThickness, markLength);
  }
}
