// The slideshow's state machine. The server owns the progress; the page asks it for the next source each time.
//
//   preparing -> checklist -> loading -> settling -> [shooting] -> displayed -> loading ...
//                             loading -> viewpoint | finishing -> finished
//
// Pausing, quitting, an error, or the loss of pixel-exact display can interrupt that cycle at any point.
import { getElement, sleep } from "/common/common.js";
import { postJson } from "/common/http.js";
import { StateMachine } from "/common/state_machine.js";
import * as cards from "./cards.js";
import { Display } from "./display.js";

// Presenter remotes send Page Down and Page Up or the arrows, "b" or "." to blank, and F5 to start.
const KEYS_BY_EVENT = {
  forward: [" ", "enter", "arrowright", "arrowdown", "pagedown", "f5"],
  back: ["arrowleft", "arrowup", "pageup", "backspace"],
  pause: ["p", "b", "."],
  toggleChecklist: ["h"],
  quit: ["q"],
};
// No photo is taken this quickly, so an earlier `forward` is a key bounce or a double press.
const MIN_DISPLAY_SECONDS = 0.25;
const TAB_ID = crypto.getRandomValues(new Uint32Array(2)).join("-");

const display = new Display();
let status; // The latest response of /api/end-display.
let lastRequest = Promise.resolve();

// Requests are sent one at a time, so an interruption reaches the server after the request that it interrupts.
function sendRequest(path, body) {
  lastRequest = lastRequest.catch(() => {}).then(() => postJson(path, { tab_id: TAB_ID, ...body }));
  return lastRequest;
}

async function endDisplay(signal, isDone = false) {
  status = await sendRequest("/api/end-display", { is_done: isDone });
  signal.throwIfAborted();
}

const INTERRUPTS = {
  quit: () => "finishing",
  displayChanged: () => !display.isPixelExact && "preparing",
};
const PLAYBACK_INTERRUPTS = { ...INTERRUPTS, pause: () => "pausing", hidden: () => "pausing" };
const goBack = () => status.previous && ["loading", { seekTo: status.previous }];

const STATES = {
  preparing: {
    async enter(signal) {
      await endDisplay(signal);
      return status.upcoming.length ? "checklist" : "finishing";
    },
  },

  checklist: {
    enter() {
      display.resize();
      display.showTestPattern();
      cards.showChecklist(status, display);
      if (!display.needsFullScreen) display.preloadSources(status.upcoming);
    },
    on: {
      // Full screen is a separate step, so that the browser's banner about it is gone before the first image.
      forward: () => (display.needsFullScreen ? "enteringFullScreen" : "loading"),
      toggleChecklist: cards.toggleChecklist,
      displayChanged: () => !display.isPixelExact && "checklist",
      quit: INTERRUPTS.quit,
    },
  },

  enteringFullScreen: {
    async enter() {
      await document.documentElement.requestFullscreen({ navigationUI: "hide" });
      return "checklist";
    },
  },

  // Ends the current display, and starts that of the next source.
  loading: {
    async enter(signal, { isDone = false, seekTo = null, isCameraMoved = false } = {}) {
      if (seekTo) await sendRequest("/api/seek", { source: seekTo });
      await endDisplay(signal, isDone);
      if (!display.isPixelExact) return "preparing";
      if (!status.upcoming.length) return "finishing";
      display.preloadSources(status.upcoming);
      if (status.is_viewpoint_due && !isCameraMoved) return "viewpoint";
      const [source] = status.upcoming;
      const bitmap = await display.loadSource(source);
      signal.throwIfAborted();
      if (!bitmap) return ["loading", { isCameraMoved }];
      cards.hideCards();
      await display.showBitmap(bitmap);
      signal.throwIfAborted();
      const sizes = { resolution: display.resolution, displayed_size: [bitmap.width, bitmap.height] };
      await sendRequest("/api/start-display", { source, ...sizes });
      document.body.dataset.number = status.next_number;
      return "settling";
    },
    on: PLAYBACK_INTERRUPTS,
  },

  settling: {
    async enter() {
      if (status.has_shutter) {
        await sleep(1000 * status.settle_seconds);
        return display.isPixelExact ? "shooting" : "preparing";
      }
      const elapsedSeconds = Math.min(MIN_DISPLAY_SECONDS, status.interval_seconds ?? Infinity);
      await sleep(1000 * elapsedSeconds);
      return ["displayed", elapsedSeconds];
    },
    on: { ...PLAYBACK_INTERRUPTS, back: goBack },
  },

  // The image stays on the screen until the command ends.
  shooting: {
    async enter() {
      await sendRequest("/api/shutter");
      return "displayed";
    },
    defer: Object.keys(PLAYBACK_INTERRUPTS),
  },

  displayed: {
    async enter(signal, elapsedSeconds = 0) {
      if (status.interval_seconds === null) return;
      await sleep(1000 * (status.interval_seconds - elapsedSeconds));
      return ["loading", { isDone: true }];
    },
    on: { ...PLAYBACK_INTERRUPTS, forward: () => ["loading", { isDone: true }], back: goBack },
  },

  viewpoint: {
    enter() {
      display.clear();
      cards.showViewpointPrompt(status);
    },
    on: { ...INTERRUPTS, forward: () => ["loading", { isCameraMoved: true }], back: goBack },
  },

  pausing: {
    async enter(signal) {
      await endDisplay(signal);
      return "paused";
    },
    defer: Object.keys(INTERRUPTS),
  },

  paused: {
    enter() {
      display.clear();
      cards.showPauseNotice(status);
    },
    on: { ...INTERRUPTS, forward: () => "loading", pause: () => "loading", back: goBack },
  },

  failed: {
    async enter(signal, error) {
      display.clear();
      display.preloadSources([]);
      cards.showErrorNotice(status, error);
      await endDisplay(signal).catch(() => {});
    },
    on: { forward: () => "loading", quit: INTERRUPTS.quit },
  },

  finishing: {
    async enter(signal) {
      await endDisplay(signal);
      await sendRequest("/api/finish");
      return "finished";
    },
  },

  finished: {
    enter() {
      display.clear();
      cards.showEndNotice(status);
      if (document.fullscreenElement) document.exitFullscreen();
    },
  },
};

const machine = new StateMachine(STATES, (error) => ["failed", error]);

document.addEventListener("keydown", (event) => {
  const name = Object.keys(KEYS_BY_EVENT).find((each) => KEYS_BY_EVENT[each].includes(event.key.toLowerCase()));
  if (!name || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  if (!event.repeat) machine.send(name);
});
document.addEventListener("click", (event) => {
  const isOutsideStartButton = !getElement("checklist").hidden && !event.target.closest("button");
  const isRepeatedClick = event.detail > 1;
  if (!isOutsideStartButton && !isRepeatedClick) machine.send("forward");
});
document.addEventListener("contextmenu", (event) => event.preventDefault());

// The browser releases the lock whenever the page is hidden, and offers none to a non-loopback page.
const requestWakeLock = () => navigator.wakeLock?.request("screen").catch(() => {});

window.addEventListener("resize", () => machine.send("displayChanged"));
document.addEventListener("fullscreenchange", () => {
  machine.send("displayChanged");
  requestWakeLock();
});
document.addEventListener("visibilitychange", () => (document.hidden ? machine.send("hidden") : requestWakeLock()));
window.addEventListener("pagehide", () => {
  postJson("/api/end-display", { tab_id: TAB_ID, is_done: false }, { keepalive: true }).catch(() => {});
});

requestWakeLock();
machine.transitionTo("preparing");
