// The listed rows, the cursor, and this tab's undo stack. The position and the stack survive a reload.
import { clamp } from "/common/common.js";

// A row as the server last reported it. An answer sends `state` back, and is saved only if that is still current.
class Entry {
  constructor([id, ...state], causeId) {
    Object.assign(this, { id, state, causeId });
  }

  // Identifies the pixels, which a decision does not change.
  get imageKey() {
    return `${this.id} ${this.state[0]}`;
  }

  get status() {
    return this.state[1];
  }

  get isAnswered() {
    return this.state[2] === "person";
  }
}

export const readSession = (key) => JSON.parse(sessionStorage.getItem(key));
export const writeSession = (key, value) => sessionStorage.setItem(key, JSON.stringify(value));

export class Queue {
  // All listed entries, or only those of `causeId`.
  entries = [];
  // In the single-pair layout, `entries.length` is the end card.
  index = 0;
  causeId = null;
  isGrid = false;
  #allEntries = [];
  #entriesById = new Map();
  #entriesByCause = new Map();

  get current() {
    return this.entries[this.index];
  }

  replaceEntries(listing) {
    this.entries = this.#allEntries = listing.rows.map((row, index) => new Entry(row, listing.cause_ids[index]));
    this.#entriesById = new Map(this.entries.map((entry) => [entry.id, entry]));
    this.#entriesByCause = Map.groupBy(this.entries, (entry) => entry.causeId);
    this.causeId = null;
  }

  updateStates(rows) {
    for (const [id, ...state] of rows) Object.assign(this.findEntry(id) ?? {}, { state });
  }

  findEntry(id) {
    return this.#entriesById.get(id);
  }

  moveTo(index) {
    if (this.causeId && !this.isGrid && index >= this.entries.length) return this.leaveGroup();
    this.index = clamp(index, 0, Math.max(0, this.entries.length - (this.isGrid ? 1 : 0)));
  }

  moveToEntry(entry) {
    if (!this.entries.includes(entry)) this.leaveGroup();
    this.moveTo(this.entries.indexOf(entry));
  }

  listSameCause(entry) {
    return this.#entriesByCause.get(entry.causeId);
  }

  // Restricts `entries` to those with the current entry's cause.
  enterGroup() {
    Object.assign(this, { causeId: this.current.causeId, entries: this.listSameCause(this.current) });
    Object.assign(this, { index: 0, isGrid: true });
  }

  // Continues at the group's first unanswered entry, or else after the group.
  leaveGroup() {
    const unanswered = this.entries.find((entry) => !entry.isAnswered);
    const index = this.#allEntries.indexOf(unanswered ?? this.entries.at(-1)) + (unanswered ? 0 : 1);
    Object.assign(this, { causeId: null, entries: this.#allEntries, index, isGrid: false });
  }
}

// The IDs of this tab's answers, oldest first.
export class UndoStack {
  #answerIds = readSession("answerIds") ?? [];

  get isEmpty() {
    return !this.#answerIds.length;
  }

  push(answerId) {
    this.#answerIds.push(answerId);
    writeSession("answerIds", this.#answerIds);
  }

  pop() {
    const answerId = this.#answerIds.pop();
    writeSession("answerIds", this.#answerIds);
    return answerId;
  }
}
