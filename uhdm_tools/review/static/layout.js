// The parts of the page around the viewer and the grid: totals, position, the message card and the toast.
import { formatNumber, getElement } from "/common/common.js";

const TOAST_MILLISECONDS = 4000;

let toastTimer;
let spotCheck = null; // The server's latest tally.

export function showToast(text) {
  showErrorToast(text);
  getElement("toast").className = "";
  toastTimer = setTimeout(hideToast, TOAST_MILLISECONDS);
}

// Stays until the next command, since it may say that an answer was not saved.
export function showErrorToast(text) {
  clearTimeout(toastTimer);
  Object.assign(getElement("toast"), { textContent: text, className: "error", hidden: false });
}

export function hideToast() {
  getElement("toast").hidden = true;
}

export function enableButtons(event, isEnabled) {
  for (const button of document.querySelectorAll(`[data-event=${event}]`)) button.disabled = !isEnabled;
}

export function showPanel(id) {
  for (const panel of document.querySelectorAll("main")) panel.hidden = panel.id !== id;
}

export function showTotals(update) {
  for (const [status, count] of Object.entries(update.counts)) {
    getElement("tabs").querySelector(`[data-argument=${status}] b`).textContent = formatNumber(count);
  }
  spotCheck = update.spot_check;
}

export function showPosition(queue, tab) {
  const { entries, current, causeId } = queue;
  const position = `${formatNumber(queue.index + 1)} of ${formatNumber(entries.length)}`;
  const groupNote = ` with this cause${queue.isGrid ? " (photo | ground truth)" : ""}`;
  getElement("position").textContent = current ? `${position}${causeId ? groupNote : ""}` : "";
  getElement("tally").textContent =
    tab === "sample" && spotCheck
      ? `${formatNumber(spotCheck.dropped_count)} wrongly kept of ${formatNumber(spotCheck.checked_count)} checked`
      : "";
  const answeredCount = entries.filter((entry) => entry.isAnswered).length;
  Object.assign(getElement("progress"), { value: answeredCount, max: entries.length || 1 });
  getElement("layout").firstChild.textContent = queue.isGrid ? "One pair" : "Grid";
  getElement("leave-group").hidden = !causeId;
  document.body.dataset.rowId = current?.id ?? "";
}

export function showMessageCard(title, text, hasButtons = false) {
  getElement("message-title").textContent = title;
  getElement("message-text").textContent = text;
  getElement("message-buttons").hidden = !hasButtons;
  showPanel("message");
}

export function showEndCard(entries, filters) {
  showMessageCard(...describeEnd(entries, filters), true);
}

function describeEnd(entries, { tab, isFiltering }) {
  if (!entries.length) {
    if (isFiltering) return ["Nothing here", "No photo matches these filters."];
    if (tab === "review") return ["Nothing is flagged", "You can rescue failed photos, or spot-check kept pairs."];
    return ["Nothing here", "No photo is in this state."];
  }
  if (tab === "sample") return ["End of the sample", spotCheck.description];
  const answered = entries.filter((entry) => entry.isAnswered);
  const droppedCount = answered.filter((entry) => entry.status === "drop").length;
  const counts = [answered.length - droppedCount, droppedCount, entries.length - answered.length];
  const [kept, dropped, unanswered] = counts.map(formatNumber);
  return ["End of the queue", `${kept} kept, ${dropped} dropped, ${unanswered} not answered.`];
}
