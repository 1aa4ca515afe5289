// The dialog for manual registration: select a photo's source, and mark the same four points in both.
import { createElement, formatNumber, getElement } from "/common/common.js";
import { buildUrl, getBitmap, getJson } from "/common/http.js";
import { getFileName } from "./details.js";
import { POINT_COUNT, PointPicker } from "./point_picker.js";

const CORNERS = [[0, 0], [1, 0], [1, 1], [0, 1]];

export class RescueDialog {
  #dialog = getElement("rescue");
  #searchInput = getElement("rescue-search");
  #candidateList = getElement("candidates");
  #submitButton = getElement("rescue-submit");
  #photoPicker = new PointPicker(getElement("rescue-photo"), () => this.#showPrompt());
  #sourcePicker = new PointPicker(getElement("rescue-source"), () => this.#showPrompt());
  #rowPath;
  #selectedSource = null;

  // `send(event)` receives "confirm" and "cancel".
  constructor(send) {
    this.#searchInput.oninput = () => this.#reportErrors(this.#loadCandidates(0));
    this.#submitButton.onclick = () => send("confirm");
    getElement("rescue-cancel").onclick = () => this.#dialog.close();
    getElement("rescue-clear").onclick = () => {
      this.#photoPicker.setPoints([]);
      this.#sourcePicker.setPoints([]);
      this.#showPrompt();
    };
    this.#dialog.onclose = () => this.#dialog.open || send("cancel");
    this.#dialog.onkeydown = (event) => {
      if (event.key !== "Enter" || this.#submitButton.disabled || event.target.matches("button:focus-visible")) return;
      event.preventDefault();
      send("confirm");
    };
  }

  // The fields of the request to /api/rows/ID/rescue.
  get correspondences() {
    return {
      source: this.#selectedSource,
      photo_points: this.#photoPicker.points,
      source_points: this.#sourcePicker.points,
    };
  }

  open(rowId) {
    this.#rowPath = `/api/rows/${rowId}`;
    this.#selectedSource = null;
    this.#searchInput.value = "";
    this.#candidateList.replaceChildren();
    this.#photoPicker.setImage(null);
    this.#sourcePicker.setImage(null);
    this.#setBusy(false);
    this.#dialog.showModal();
    this.#reportErrors(this.#loadPhoto());
    this.#reportErrors(this.#selectBestCandidate());
  }

  close() {
    this.#dialog.close();
  }

  showProgress() {
    this.#setBusy(true);
    this.#showMessage("Aligning and checking…");
  }

  // Reopens the dialog if it was closed during the registration, with its points intact.
  showRefusal(text) {
    this.#setBusy(false);
    this.#dialog.showModal();
    this.#showMessage(text, true);
  }

  #setBusy(isBusy) {
    for (const element of this.#dialog.querySelectorAll("input, button, #candidates, .pickers")) element.inert = isBusy;
    this.#dialog.closedBy = isBusy ? "none" : "closerequest";
    this.#showPrompt();
    this.#submitButton.disabled ||= isBusy;
    if (!isBusy) this.#dialog.focus();
  }

  #reportErrors(promise) {
    promise.catch((error) => this.#showMessage(error.message, true));
  }

  async #loadPhoto() {
    const rowPath = this.#rowPath;
    const bitmap = await getBitmap(`${rowPath}/photo`);
    if (rowPath !== this.#rowPath) return;
    this.#photoPicker.setImage(bitmap);
    if (this.#selectedSource) this.#showPrompt();
  }

  async #selectBestCandidate() {
    const sources = await this.#loadCandidates(0);
    if (!sources || this.#selectedSource) return;
    if (!sources.length) throw new Error("This dataset has no sources to select: run uhdm align with --sources.");
    await this.#selectSource(sources[0]);
  }

  // Lists one more page of sources, from `offset`. Resolves to them, or to null if the request became obsolete.
  async #loadCandidates(offset) {
    const [rowPath, search] = [this.#rowPath, this.#searchInput.value];
    const { sources, total_count: totalCount } = await getJson(`${rowPath}/sources`, { search, offset });
    if (rowPath !== this.#rowPath || search !== this.#searchInput.value) return null;
    for (const button of [...this.#candidateList.children].slice(offset)) button.remove();
    this.#candidateList.append(...sources.map((source) => this.#createCandidateButton(source)));
    const nextOffset = offset + sources.length;
    if (nextOffset < totalCount) {
      const onclick = () => this.#reportErrors(this.#loadCandidates(nextOffset));
      const label = `${formatNumber(totalCount - nextOffset)} more…`;
      this.#candidateList.append(createElement("button", { id: "more-sources", onclick }, label));
    }
    return sources;
  }

  #createCandidateButton(source) {
    const src = buildUrl(`${this.#rowPath}/source`, { name: source, thumbnail: "" });
    const onclick = () => this.#reportErrors(this.#selectSource(source));
    const properties = { title: source, ariaPressed: source === this.#selectedSource, onclick };
    const thumbnail = createElement("img", { loading: "lazy", src, alt: "" });
    return createElement("button", properties, thumbnail, getFileName(source));
  }

  async #selectSource(source) {
    this.#selectedSource = source;
    for (const button of this.#candidateList.children) button.ariaPressed = button.title === source;
    this.#sourcePicker.setImage(null);
    this.#showPrompt();
    const bitmap = await getBitmap(`${this.#rowPath}/source`, { name: source });
    if (source !== this.#selectedSource) return;
    this.#sourcePicker.setImage(bitmap, CORNERS);
    if (this.#photoPicker.hasImage) this.#showPrompt(); // Otherwise keep "Loading", or the photo's error.
  }

  #showPrompt() {
    const [sourceCount, photoCount] = [this.#sourcePicker.points.length, this.#photoPicker.points.length];
    const matchedCount = Math.min(sourceCount, photoCount);
    this.#submitButton.disabled = matchedCount < POINT_COUNT;
    if (!this.#sourcePicker.hasImage || !this.#photoPicker.hasImage) {
      this.#showMessage("Loading…");
    } else if (matchedCount < POINT_COUNT) {
      this.#showMessage(`Click point ${matchedCount + 1} in the ${photoCount < sourceCount ? "photo" : "source"}.`);
    } else {
      this.#showMessage("Drag any point to adjust it.");
    }
  }

  #showMessage(text, isError = false) {
    Object.assign(getElement("rescue-message"), { textContent: text, className: isError ? "error" : "" });
  }
}
