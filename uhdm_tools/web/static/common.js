// DOM and timing helpers of both pages. Text is always inserted as text, never as markup.

export const getElement = (id) => document.getElementById(id);
export const formatNumber = (number) => number.toLocaleString("en");
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
export const clamp = (value, minimum, maximum) => Math.min(Math.max(value, minimum), maximum);
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

// Resolves once the current content has been painted. A hidden tab paints nothing, so there it waits.
export const waitForPaint = () => new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)));

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Returns [width, height] in device pixels. `innerWidth` and `clientWidth` are rounded to CSS pixels, which at
// scalings such as 175% would stretch the image.
export function measureDeviceSize(element) {
  const { width, height } = element.getBoundingClientRect();
  return [width, height].map((length) => Math.max(1, Math.round(length * devicePixelRatio)));
}

// Gives `canvas` one pixel per device pixel of its parent. A change of size clears it.
export function fitCanvasToParent(canvas) {
  const [width, height] = measureDeviceSize(canvas.parentElement);
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  Object.assign(canvas.style, { width: `${width / devicePixelRatio}px`, height: `${height / devicePixelRatio}px` });
}
