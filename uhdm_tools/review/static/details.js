// A row as text: the panel beside the viewer, and the badges that the grid also uses.
import { createElement, formatNumber, getElement } from "/common/common.js";

const STATUS_LABELS = { review: "Flagged", keep: "Kept", drop: "Dropped", failed: "Failed" };

export const getFileName = (path) => path.split("/").at(-1);
export const getRowName = (row) => getFileName(row.capture) || row.id;
export const formatError = (row) => (row.error_px === null ? "" : `${row.error_px.toFixed(2)} px`);

const createBadge = (text, className = "") => createElement("span", { className: `badge ${className}` }, text);

export function createBadges(entry, row) {
  const statusBadge = createBadge(STATUS_LABELS[entry.status], entry.status);
  return row.fault ? [statusBadge, createBadge(row.fault)] : [statusBadge];
}

// `row` is undefined if it is no longer in the manifest.
export function showDetails(entry, row, sameCauseCount) {
  getElement("details").hidden = !row;
  if (!row) return;
  const manualBadges = entry.isAnswered ? [createBadge("manual", "muted")] : [];
  getElement("badges").replaceChildren(...createBadges(entry, row), ...manualBadges);
  getElement("name").textContent = getRowName(row);
  getElement("reason").textContent = row.reason || "It passed every automatic check.";
  getElement("same-cause").hidden = sameCauseCount < 2;
  getElement("same-cause").firstChild.textContent = `Review all ${formatNumber(sameCauseCount)} with this cause`;

  const measurements = [
    ["Error (p95)", formatError(row)],
    ["Frame measured", row.measured === null ? "" : `${Math.round(100 * row.measured)}%`],
    ["Moiré strength", row.moire_strength?.toFixed(1)],
    ["Color shift (ΔE)", row.colour_shift?.toFixed(1)],
  ];
  getElement("measurements").hidden = !row.has_pair;
  getElement("measurements").replaceChildren(
    ...measurements.map(([label, value]) => createElement("div", {}, label, createElement("b", {}, value || "–"))),
  );

  const properties = [
    ["Source", getFileName(row.source), row.source],
    ["Camera", row.camera],
    ["Screen", row.screen],
    ["Size", row.width && `${formatNumber(row.width)} × ${formatNumber(row.height)}`],
    ["Row", row.id, row.capture],
  ];
  getElement("properties").replaceChildren(
    ...properties.flatMap(([label, value, title = ""]) =>
      value ? [createElement("dt", {}, label), createElement("dd", { title }, value)] : [],
    ),
  );
}
