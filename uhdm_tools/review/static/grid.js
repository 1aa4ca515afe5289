// A page of thumbnails, and the selection that a bulk decision applies to.
// A page never scrolls, so a thumbnail that has been painted has been on the screen.
import { clamp, createElement, formatNumber, getElement, waitForPaint } from "/common/common.js";
import { ConnectionError, getBitmap, getJson } from "/common/http.js";
import { createBadges, formatError, getRowName } from "./details.js";

// In CSS pixels, including the gap between tiles.
const MIN_TILE_WIDTH = 200;
const MIN_TILE_HEIGHT = 190;
const MAX_TILES_PER_AXIS = 12;
// Below the browser's six connections, so that an answer never waits for a free one.
const CONCURRENT_THUMBNAILS = 3;

export class Grid {
  selection = new Set();
  columnCount = 1;
  pageSize = 1;
  #queue;
  #send;
  #container = getElement("tiles");
  #tilesByEntry = new Map();
  #pageKey = "";
  // By `imageKey`, for each tile that has been on the screen: whether its image could be decoded.
  #displayResults = new Map();

  // `send(event, argument)` receives "clickTile", "openTile", "resizeGrid" and "connectionLost".
  constructor(queue, send) {
    this.#queue = queue;
    this.#send = send;
    window.addEventListener("resize", () => send("resizeGrid"));
  }

  get pageEntries() {
    return [...this.#tilesByEntry.keys()];
  }

  countUndisplayed() {
    return [...this.selection].filter((entry) => !this.#displayResults.has(entry.imageKey)).length;
  }

  countUnreadable() {
    return [...this.selection].filter((entry) => this.#displayResults.get(entry.imageKey) === false).length;
  }

  reset() {
    this.selection.clear();
    this.#displayResults.clear();
    this.clearPage();
  }

  // Also stops the loading of thumbnails.
  clearPage() {
    this.#pageKey = "";
    this.#tilesByEntry = new Map();
    this.#container.replaceChildren();
  }

  // Shows the page that contains the queue's cursor. Its thumbnails continue to load after this resolves.
  async showPage(signal) {
    this.#fitToContainer();
    const { entries, index, causeId } = this.#queue;
    const firstIndex = index - (index % this.pageSize);
    const pageEntries = entries.slice(firstIndex, firstIndex + this.pageSize);
    const pageKey = String([causeId, firstIndex, pageEntries.map((entry) => entry.imageKey)]);
    if (pageKey !== this.#pageKey) {
      this.clearPage();
      const rows = await getJson("/api/rows", pageEntries.map((entry) => ["id", entry.id]));
      signal.throwIfAborted();
      for (const row of rows) {
        const entry = this.#queue.findEntry(row.id);
        this.#tilesByEntry.set(entry, this.#createTile(row, entries.indexOf(entry, firstIndex)));
      }
      this.#container.replaceChildren(...this.#tilesByEntry.values().map((tile) => tile.element));
      this.#pageKey = pageKey;
      this.#loadThumbnails(causeId ? { fault: "" } : {});
    }
    const pageCount = Math.ceil(entries.length / this.pageSize);
    getElement("page").textContent = `${formatNumber(firstIndex / this.pageSize + 1)} / ${formatNumber(pageCount)}`;
    for (const [entry, tile] of this.#tilesByEntry) {
      tile.element.classList.toggle("current", entry === this.#queue.current);
      tile.badges.replaceChildren(...createBadges(entry, tile.row));
    }
    this.#showSelection();
  }

  // Selects all of `entries`, or deselects them if all were selected.
  toggleSelection(entries) {
    const isSelecting = entries.some((entry) => !this.selection.has(entry));
    for (const entry of entries) this.selection[isSelecting ? "add" : "delete"](entry);
    this.#showSelection();
  }

  #fitToContainer() {
    const { clientWidth, clientHeight, style } = this.#container;
    this.columnCount = clamp(Math.floor(clientWidth / MIN_TILE_WIDTH), 1, MAX_TILES_PER_AXIS);
    const rowCount = clamp(Math.floor(clientHeight / MIN_TILE_HEIGHT), 1, MAX_TILES_PER_AXIS);
    this.pageSize = this.columnCount * rowCount;
    style.gridTemplate = `repeat(${rowCount}, minmax(0, 1fr)) / repeat(${this.columnCount}, minmax(0, 1fr))`;
  }

  #showSelection() {
    for (const [entry, tile] of this.#tilesByEntry) tile.checkbox.checked = this.selection.has(entry);
    const selectedCount = this.selection.size;
    const undisplayedCount = this.countUndisplayed();
    const remainder = undisplayedCount ? `, ${formatNumber(undisplayedCount)} not displayed yet` : "";
    getElement("selection").textContent = selectedCount
      ? `${formatNumber(selectedCount)} selected${remainder}`
      : "Click to select, double-click to open";
    const entryCount = this.#queue.entries.length;
    getElement("select-all").textContent =
      selectedCount === entryCount ? "Select none" : `Select all ${formatNumber(entryCount)}`;
  }

  #createTile(row, index) {
    const canvas = createElement("canvas");
    const checkbox = createElement("input", { type: "checkbox", tabIndex: -1, ariaLabel: `Select ${getRowName(row)}` });
    const errorBadge = createElement("span", { className: "badge error", hidden: !formatError(row) }, formatError(row));
    const badges = createElement("p");
    const element = createElement("div", { className: "tile", title: row.reason });
    element.append(canvas, checkbox, errorBadge, createElement("p", {}, getRowName(row)), badges);
    element.onclick = (event) => this.#send("clickTile", { index, isRange: event.shiftKey });
    element.ondblclick = () => this.#send("openTile");
    return { element, canvas, checkbox, badges, row };
  }

  #loadThumbnails(query) {
    const remainingTiles = this.#tilesByEntry.entries();
    const loadRemaining = async () => {
      for (const [entry, tile] of remainingTiles) {
        if (tile.element.isConnected) await this.#loadThumbnail(entry.imageKey, tile, query);
      }
    };
    for (let count = 0; count < CONCURRENT_THUMBNAILS; count++) loadRemaining();
  }

  async #loadThumbnail(imageKey, { element, canvas, row }, query) {
    let isReadable = true;
    try {
      const bitmap = await getBitmap(`/api/rows/${row.id}/thumbnail`, query);
      Object.assign(canvas, { width: bitmap.width, height: bitmap.height });
      canvas.getContext("bitmaprenderer").transferFromImageBitmap(bitmap);
    } catch (error) {
      if (error instanceof ConnectionError) return this.#send("connectionLost", error);
      canvas.replaceWith(createElement("small", {}, error.message));
      isReadable = false;
    }
    waitForPaint().then(() => {
      if (!element.checkVisibility()) return;
      this.#displayResults.set(imageKey, isReadable);
      element.classList.add("displayed");
      this.#showSelection();
    });
  }
}
