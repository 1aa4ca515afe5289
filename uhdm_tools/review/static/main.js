// The review page's state machine.
//
//   listing -> opening -> revealing -> pair -> saving -> opening ...
//              opening -> grid | end           pair -> rescue <-> registering -> opening
//
// Only `pair` and `grid` accept an answer, and they are entered only after their content has been painted. Input is
// never queued. Any state goes to `offline` on an error, and from there to `listing` once the server responds.
import { formatCount, formatNumber, getElement, sleep, waitForPaint } from "/common/common.js";
import { ConnectionError, ResponseError, getJson, postJson } from "/common/http.js";
import { StateMachine } from "/common/state_machine.js";
import { getRowName, showDetails } from "./details.js";
import { Filters } from "./filters.js";
import { Grid } from "./grid.js";
import { bindInput } from "./input.js";
import * as layout from "./layout.js";
import { PairCache } from "./pair.js";
import { Queue, UndoStack, readSession, writeSession } from "./queue.js";
import { RescueDialog } from "./rescue.js";
import { Viewer } from "./viewer.js";

// Shorter than a human's visual reaction time, so an earlier answer was meant for the previous pair.
const MIN_VIEW_MILLISECONDS = 150;
const RECONNECT_MILLISECONDS = 500;
const RESCUE_OUTCOMES = { keep: "Rescued: it passed every check.", review: "Aligned, but flagged: keep or drop it." };

const send = (event, argument) => machine.send(event, argument);
const queue = new Queue();
const undoStack = new UndoStack();
const filters = new Filters(() => send("changeFilter"));
const grid = new Grid(queue, send);
const rescueDialog = new RescueDialog(send);
const viewer = new Viewer((error) =>
  error instanceof ConnectionError ? send("connectionLost", error) : layout.showErrorToast(error.message),
);
const pairCache = new PairCache(viewer);
let currentRow; // The columns of the pair in the viewer.

function applyUpdate(update) {
  queue.updateStates(update.rows);
  layout.showTotals(update);
  if ("answer_id" in update) undoStack.push(update.answer_id);
}

// Posts an answer. Resolves to the server's update, or rejects after saying that `description` was not saved.
async function postAnswer(path, body, description) {
  try {
    const update = await postJson(path, body);
    applyUpdate(update);
    return update;
  } catch (error) {
    const changedIds = error.body?.changed_ids ?? [];
    if (changedIds.length) applyUpdate(error.body);
    for (const id of changedIds) grid.selection.delete(queue.findEntry(id));
    const cause = error instanceof ConnectionError ? "The server did not respond." : error.message;
    layout.showErrorToast(`Your answer (${description}) was not saved. ${cause}`);
    throw error;
  }
}

async function openPair(signal, entry) {
  layout.showPanel("single");
  grid.clearPage();
  viewer.resize();
  const result = await pairCache.loadPair(entry).catch((error) => {
    if (error instanceof ResponseError) return { error };
    throw error;
  });
  const [row] = result.error ? await getJson("/api/rows", { id: entry.id }) : [result.row];
  signal.throwIfAborted();
  currentRow = row;
  showDetails(entry, row, queue.causeId ? 0 : queue.listSameCause(entry).length);
  viewer.showPair(result.error ? null : result);
  Object.assign(getElement("load-error"), { hidden: !result.error, textContent: result.error?.message });
  pairCache.prefetchAround(queue.entries, queue.index);
}

const canKeepCurrent = () => Boolean(viewer.pair?.row.has_pair);

function moveTo(index, isGrid = queue.isGrid) {
  queue.isGrid = isGrid;
  queue.moveTo(index);
  return "opening";
}

function leaveGroup() {
  if (!queue.causeId) return;
  queue.leaveGroup();
  grid.selection.clear();
  return "opening";
}

function enterGroup() {
  const { current } = queue;
  if (!current || queue.listSameCause(current).length < 2) return;
  queue.enterGroup();
  grid.reset();
  grid.toggleSelection(queue.entries.filter((entry) => entry.status === current.status));
  return "opening";
}

function setMode(mode) {
  viewer.setMode(mode);
  pairCache.prefetchAround(queue.entries, queue.index);
}

function decideSelection(decision) {
  const entries = [...grid.selection];
  const [undisplayedCount, unreadableCount] = [grid.countUndisplayed(), grid.countUnreadable()];
  if (!entries.length) {
    layout.showToast("Nothing is selected: click a tile, or press Space.");
  } else if (undisplayedCount) {
    const pairs = formatCount(undisplayedCount, "selected pair");
    layout.showErrorToast(`Not saved: you have not seen ${pairs} yet. Page Down and Page Up show the other pages.`);
  } else if (decision === "keep" && unreadableCount) {
    const pairs = formatCount(unreadableCount, "selected pair");
    layout.showErrorToast(`Not saved: ${pairs} cannot be read. Deselect those.`);
  } else {
    return ["saving", { decision, entries, description: `${decision} ${formatCount(entries.length, "pair")}` }];
  }
}

const QUERY_EVENTS = {
  changeFilter: () => "listing",
  selectTab(tab = filters.nextTab) {
    filters.query = { tab };
    return "listing";
  },
};
const NAVIGATION_EVENTS = {
  ...QUERY_EVENTS,
  step: (direction) => moveTo(queue.index + Number(direction)),
  stepRow: (direction) => queue.isGrid && moveTo(queue.index + direction * grid.columnCount),
  stepPage: (direction) => queue.isGrid && moveTo(queue.index + direction * grid.pageSize),
  toggleGrid: () => moveTo(queue.index, !queue.isGrid),
  toggleGroup: () => (queue.causeId ? leaveGroup() : enterGroup()),
  leaveGroup,
  openTile: () => queue.isGrid && moveTo(queue.index, false),
  resizeGrid: () => queue.isGrid && "opening",
  undo: () => (undoStack.isEmpty ? layout.showToast("There is nothing to undo in this tab.") : "undoing"),
  refresh: () => "listing",
  finish: () => "confirmingFinish",
  help: () => getElement("help").showModal(),
  connectionLost: (error) => ["offline", error],
};
const VIEWER_EVENTS = {
  ...NAVIGATION_EVENTS,
  setMode,
  toggleCurrent: () => setMode(viewer.mode === "gt" ? "photo" : "gt"),
  zoom: (direction) => viewer.stepZoom(Number(direction)),
  zoomToFit: () => viewer.zoomToFit(),
  showMaxError: () => viewer.showMaxError(),
  pan: (offsets) => viewer.panBy(...offsets),
};
// A filter control already shows its new value, so its event must not be lost.
const DEFERRED_EVENTS = ["changeFilter", "resizeGrid"];

const STATES = {
  listing: {
    async enter(signal, rowId) {
      const listing = await getJson("/api/list", filters.query);
      signal.throwIfAborted();
      pairCache.clear();
      grid.reset();
      queue.replaceEntries(listing);
      filters.showListing(listing);
      layout.showTotals(listing);
      getElement("dataset").textContent = listing.dataset;
      const index = queue.entries.indexOf(queue.findEntry(rowId));
      if (index >= 0 || filters.tab !== "sample") return moveTo(index);
      const unansweredIndex = queue.entries.findIndex((entry) => !entry.isAnswered);
      return moveTo(unansweredIndex >= 0 ? unansweredIndex : queue.entries.length);
    },
    on: QUERY_EVENTS,
  },

  // Displays whatever is at the queue's cursor.
  opening: {
    async enter(signal) {
      const { current, isGrid } = queue;
      writeSession("position", { query: filters.query, rowId: current?.id, isGrid });
      if (!current || isGrid) pairCache.clear();
      if (!current) {
        layout.showEndCard(queue.entries, filters);
      } else if (isGrid) {
        layout.showPanel("grid");
        await grid.showPage(signal);
      } else {
        await openPair(signal, current);
      }
      layout.showPosition(queue, filters.tab);
      layout.enableButtons("undo", !undoStack.isEmpty);
      getElement("keep").disabled = !canKeepCurrent();
      layout.enableButtons("rescue", Boolean(currentRow?.capture));
      if (!current) return "end";
      return isGrid ? "grid" : "revealing";
    },
    on: NAVIGATION_EVENTS,
  },

  revealing: {
    async enter() {
      await waitForPaint();
      await sleep(MIN_VIEW_MILLISECONDS);
      return "pair";
    },
    on: VIEWER_EVENTS,
  },

  pair: {
    on: {
      ...VIEWER_EVENTS,
      decide(decision) {
        if (!currentRow) return;
        if (decision === "keep" && !canKeepCurrent()) {
          return layout.showErrorToast("There is no readable pair to keep.");
        }
        return ["saving", { decision, entries: [queue.current], description: `${decision} ${getRowName(currentRow)}` }];
      },
      rescue: () => currentRow?.capture && "rescue",
    },
  },

  grid: {
    on: {
      ...NAVIGATION_EVENTS,
      decide: decideSelection,
      toggleCurrent: () => grid.toggleSelection([queue.current]),
      selectPage: () => grid.toggleSelection(grid.pageEntries),
      selectAll: () => grid.toggleSelection(queue.entries),
      clickTile({ index, isRange }) {
        const anchorIndex = isRange ? queue.index : index;
        grid.toggleSelection(queue.entries.slice(Math.min(anchorIndex, index), Math.max(anchorIndex, index) + 1));
        return moveTo(index);
      },
    },
  },

  end: { on: NAVIGATION_EVENTS },

  saving: {
    async enter(signal, { decision, entries, description }) {
      const states = Object.fromEntries(entries.map((entry) => [entry.id, entry.state]));
      try {
        await postAnswer("/api/decide", { decision, states }, description);
      } catch (error) {
        if (!(error instanceof ResponseError)) throw error;
        pairCache.clear(); // The row's columns or files have changed.
        return "opening";
      }
      for (const entry of entries) grid.selection.delete(entry);
      if (!queue.isGrid) return moveTo(queue.index + 1);
      layout.showToast(`${decision === "keep" ? "Kept" : "Dropped"} ${formatNumber(entries.length)}. Press U to undo.`);
      const isGroupAnswered = queue.causeId && queue.entries.every((entry) => entry.isAnswered);
      return isGroupAnswered ? leaveGroup() : "opening";
    },
    defer: DEFERRED_EVENTS,
  },

  undoing: {
    async enter() {
      const body = { answer_id: undoStack.pop() };
      const { rows, skipped_count: skippedCount } = await postAnswer("/api/undo", body, "undo").catch((error) => {
        undoStack.push(body.answer_id); // The next undo must retry this answer, and not take back an older one.
        throw error;
      });
      if (skippedCount) {
        const pairs = formatCount(skippedCount, "pair");
        layout.showErrorToast(`Not undone for ${pairs} that another tab or command has changed since.`);
      } else if (rows.length !== 1) {
        layout.showToast(`Undone: ${formatCount(rows.length, "pair")} restored.`);
      }
      if (!rows.length) return ["listing", queue.current?.id];
      const [rowId, , status] = rows[0];
      if (!queue.findEntry(rowId)) {
        filters.query = { tab: status };
        return ["listing", rowId];
      }
      queue.moveToEntry(queue.findEntry(rowId));
      return "opening";
    },
    defer: DEFERRED_EVENTS,
  },

  rescue: {
    enter(signal, refusal) {
      if (refusal) rescueDialog.showRefusal(refusal);
      else rescueDialog.open(queue.current.id);
    },
    on: { confirm: () => "registering", cancel: () => "opening" },
  },

  registering: {
    async enter() {
      const { id, state } = queue.current;
      rescueDialog.showProgress();
      try {
        const body = { state, ...rescueDialog.correspondences };
        await postAnswer(`/api/rows/${id}/rescue`, body, `rescue ${getRowName(currentRow)}`);
        layout.showToast(RESCUE_OUTCOMES[queue.current.status]);
      } catch (error) {
        // After a conflict the user must see the row's new state. After any other error the points are still valid.
        if (!error.body?.changed_ids) return ["rescue", error.message];
      }
      rescueDialog.close();
      pairCache.clear();
      return "opening";
    },
  },

  offline: {
    async enter(signal, error) {
      pairCache.clear();
      grid.clearPage();
      for (let lastError = error; lastError; ) {
        layout.showMessageCard("Waiting for the server", `${lastError.message} This page then continues by itself.`);
        await sleep(RECONNECT_MILLISECONDS);
        lastError = await getJson("/api/rows").then(() => null, (nextError) => nextError);
        signal.throwIfAborted();
      }
      return ["listing", readSession("position")?.rowId];
    },
    on: QUERY_EVENTS,
  },

  confirmingFinish: {
    enter() {
      getElement("confirm-finish").returnValue = "";
      getElement("confirm-finish").showModal();
    },
    on: { confirm: () => "finishing", cancel: () => "opening" },
  },

  finishing: {
    async enter() {
      await postJson("/api/finish");
      return "finished";
    },
  },

  finished: {
    enter() {
      pairCache.clear();
      grid.clearPage();
      layout.showMessageCard("Review finished", "Every answer is saved. You can close this tab.");
      getElement("filters").inert = true;
    },
  },
};

const machine = new StateMachine(STATES, (error) => ["offline", error]);

bindInput(filters, (event, argument) => {
  if (document.body.dataset.state !== "offline") layout.hideToast();
  send(event, argument);
});
getElement("help").onclick = () => getElement("help").close();
getElement("confirm-finish").onclose = (event) => send(event.target.returnValue || "cancel");

const position = readSession("position");
if (position) {
  filters.query = position.query;
  queue.isGrid = position.isGrid;
}
machine.transitionTo(["listing", position?.rowId]);
