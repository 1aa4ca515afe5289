// The tabs and filter controls, which together make the query of /api/list.
import { createElement, formatNumber, getElement } from "/common/common.js";

export class Filters {
  tab = "";
  #tabButtons = [...getElement("tabs").children];
  #controls = [...getElement("filters").querySelectorAll("[name]")];
  #selects = this.#controls.filter((control) => control.matches("select"));

  constructor(onChange) {
    // A choice made with the pointer returns the keyboard to the page. One made by typing must keep the focus, or
    // the remaining letters would be taken as commands.
    let isTyping = false;
    for (const control of this.#controls) {
      control.onkeydown = (event) => {
        isTyping = true;
        if (event.key !== "Enter" && event.key !== "Escape") return;
        event.preventDefault();
        control.blur();
      };
      control.onpointerdown = control.onblur = () => (isTyping = false);
      control.oninput = () => {
        if (control.matches("select") && !isTyping) control.blur();
        onChange();
      };
    }
  }

  get query() {
    return Object.fromEntries([["tab", this.tab], ...this.#controls.map(({ name, value }) => [name, value])]);
  }

  set query({ tab, ...values }) {
    this.tab = tab;
    for (const control of this.#controls) {
      const value = values[control.name] ?? "";
      if (this.#selects.includes(control)) setOptions(control, [], value);
      else control.value = value;
    }
  }

  get isFiltering() {
    return this.#controls.some((control) => control.value);
  }

  get nextTab() {
    const tabs = this.#tabButtons.map((button) => button.dataset.argument);
    return tabs[(tabs.indexOf(this.tab) + 1) % tabs.length];
  }

  includes(element) {
    return this.#controls.includes(element);
  }

  focusSearch() {
    this.#controls.at(-1).focus();
  }

  showListing(listing) {
    this.tab = listing.tab;
    for (const button of this.#tabButtons) button.ariaCurrent = button.dataset.argument === this.tab;
    for (const select of this.#selects) setOptions(select, listing.choices[select.name], select.value);
  }
}

// `counts` is a list of [value, row count]. `selectedValue` remains an option even if no row has it.
function setOptions(select, counts, selectedValue) {
  const countsByValue = new Map(counts);
  if (selectedValue && !countsByValue.has(selectedValue)) countsByValue.set(selectedValue, 0);
  const options = [...countsByValue].map(([value, count]) =>
    createElement("option", { value }, `${value} (${formatNumber(count)})`),
  );
  select.replaceChildren(createElement("option", { value: "" }, select.dataset.all), ...options);
  select.value = selectedValue;
}
