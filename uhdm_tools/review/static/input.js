// Translates keys and clicks into events of the page's state machine.

const PAN_STEP = 200; // In device pixels.
const ARROW_DIRECTIONS = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] };
// By key: [event, argument].
const KEY_BINDINGS = {
  k: ["decide", "keep"],
  d: ["decide", "drop"],
  u: ["undo"],
  r: ["rescue"],
  q: ["finish"],
  s: ["step", 1],
  arrowright: ["step", 1],
  arrowleft: ["step", -1],
  arrowdown: ["stepRow", 1],
  arrowup: ["stepRow", -1],
  pagedown: ["stepPage", 1],
  pageup: ["stepPage", -1],
  t: ["selectTab"],
  g: ["toggleGrid"],
  c: ["toggleGroup"],
  escape: ["leaveGroup"],
  a: ["selectPage"],
  enter: ["openTile"],
  " ": ["toggleCurrent"],
  1: ["setMode", "flicker"],
  2: ["setMode", "wipe"],
  3: ["setMode", "difference"],
  4: ["setMode", "photo"],
  5: ["setMode", "gt"],
  "+": ["zoom", 1],
  "=": ["zoom", 1],
  "-": ["zoom", -1],
  f: ["zoomToFit"],
  w: ["showMaxError"],
  "?": ["help"],
};
// The second click of a double click on these would act on the next pair or answer.
const SINGLE_CLICK_EVENTS = ["decide", "undo"];

export function bindInput(filters, send) {
  document.addEventListener("keydown", (event) => {
    const key = event.key.toLowerCase();
    const { target } = event;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (filters.includes(target) || document.querySelector("dialog[open]")) return;
    if (target.matches("button") && [" ", "enter"].includes(key)) {
      if (event.repeat) event.preventDefault(); // A held Enter would click the button repeatedly.
    } else if (key === "/") {
      event.preventDefault();
      filters.focusSearch();
    } else if (event.shiftKey && key in ARROW_DIRECTIONS) {
      send("pan", ARROW_DIRECTIONS[key].map((sign) => sign * PAN_STEP));
    } else if (key in KEY_BINDINGS) {
      event.preventDefault();
      if (!event.repeat || key in ARROW_DIRECTIONS) send(...KEY_BINDINGS[key]);
    }
  });

  document.addEventListener("click", (event) => {
    const button = event.target.closest("[data-event]");
    if (!button) return;
    button.blur(); // Otherwise Space would click it again.
    const { event: name, argument } = button.dataset;
    if (event.detail <= 1 || !SINGLE_CLICK_EVENTS.includes(name)) send(name, argument);
  });
}
