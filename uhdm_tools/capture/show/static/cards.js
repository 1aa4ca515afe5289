// The checklist and the notices that are shown between images. `status` is the response of /api/end-display.
import { createElement, formatCount, formatNumber, getElement } from "/common/common.js";

const MAX_LISTED_SKIPPED = 5;

const describeNext = (status) => `image ${formatNumber(status.next_number)} of ${formatNumber(status.source_count)}`;

function showCard(id) {
  for (const card of document.querySelectorAll(".card")) card.hidden = card.id !== id;
}

export const hideCards = () => showCard(null);

export function toggleChecklist() {
  getElement("checklist").hidden = !getElement("checklist").hidden;
}

export function showChecklist(status, display) {
  const { pending_count: pendingCount, interval_seconds: intervalSeconds } = status;
  const isResumed = pendingCount + status.skipped.length < status.source_count;
  const sentences = [
    status.is_new_round && "Every image has been displayed on this screen: this is a new round.",
    `${isResumed ? "Resumes at" : "Starts with"} ${describeNext(status)}.`,
    intervalSeconds === null ? "Advances by key or remote." : `Advances after ${intervalSeconds} s.`,
    status.has_shutter && "Runs your shutter command.",
  ];
  getElement("plan").textContent = sentences.filter(Boolean).join(" ");
  getElement("resolution").textContent = [status.screen, display.resolution.join(" × ")].filter(Boolean).join(" · ");
  getElement("begin").textContent = display.needsFullScreen ? "Full screen" : "Start";
  showCard("checklist");
}

function showNotice(status, title, text, keyHint) {
  const { skipped = [], source_count: sourceCount = 1, pending_count: pendingCount = 1 } = status ?? {};
  getElement("notice-title").textContent = title;
  getElement("notice-text").textContent = text;
  getElement("notice-keys").textContent = keyHint;
  Object.assign(getElement("notice-progress"), { max: sourceCount, value: sourceCount - pendingCount });
  const skippedLines = [`Skipped ${formatCount(skipped.length, "source")}:`, ...skipped.slice(0, MAX_LISTED_SKIPPED)];
  if (skipped.length > MAX_LISTED_SKIPPED) skippedLines.push("The terminal lists the others.");
  getElement("skipped").replaceChildren(...skippedLines.map((line) => createElement("p", {}, line)));
  getElement("skipped").hidden = !skipped.length;
  showCard("notice");
}

export function showViewpointPrompt(status) {
  const keyHint = `Space continues with ${describeNext(status)}.`;
  showNotice(status, "Move the camera", "Choose a new distance and angle, and focus again.", keyHint);
}

export function showPauseNotice(status) {
  const text = status.upcoming.length ? `Next is ${describeNext(status)}.` : "The last image has been photographed.";
  showNotice(status, "Paused", text, "Space continues. Q quits.");
}

export function showErrorNotice(status, error) {
  showNotice(status, "Paused", error.message, "Space tries again. Q quits.");
}

export function showEndNotice(status) {
  const title = status.upcoming.length ? "Stopped" : "That was the last image";
  const command = status.has_start_option ? "the command without --start" : "the same command";
  const sentences = [
    status.pending_count && `${formatCount(status.pending_count, "image")} left: run ${command} to resume.`,
    "Copy the photos to this computer and run uhdm align.",
  ];
  showNotice(status, title, sentences.filter(Boolean).join(" "), "You can close this tab.");
}
