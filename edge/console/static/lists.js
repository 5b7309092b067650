// Components shared by all lists: filters, pagination, and loading and error states.

import { createField, h, setChildren } from "./dom.js";
import { buildLinkWithQuery, updateQuery } from "./router.js";
import { formatCount } from "./format.js";

export const PAGE_SIZE = 50;

export function createFilterForm(...controls) {
  const form = h("form.filters", ...controls);
  const applyFilters = () =>
    updateQuery({ ...Object.fromEntries(new FormData(form)), page: null, id: null });
  form.onchange = applyFilters;
  form.onsubmit = (event) => {
    event.preventDefault();
    applyFilters();
  };
  return form;
}

// Back and reload change the URL while the form stays mounted, so its values must follow the
// query.
export function setFormValues(form, query) {
  for (const control of form.elements) {
    if (control.name && control !== document.activeElement) {
      control.value = query[control.name] ?? "";
    }
  }
}

export const createDateField = (label, name) =>
  createField(label, h("input", { type: "date", name }));

// Convert an inclusive range of dates in the browser's time zone to timestamps.
export function getDateRange({ since, until }) {
  const getMidnight = (day, dayOffset) => {
    const date = new Date(`${day}T00:00`);
    date.setDate(date.getDate() + dayOffset);
    return Number.isNaN(date.getTime()) ? null : date.toISOString();
  };
  return { since: since && getMidnight(since, 0), before: until && getMidnight(until, 1) };
}

export function createPager(query, total, noun) {
  const page = Number(query.page) || 0;
  const lastPage = Math.max(0, Math.ceil(total / PAGE_SIZE) - 1);
  const createPageLink = (targetPage, text, isEnabled) =>
    h(
      isEnabled ? "a.button" : "span.button.off",
      isEnabled && { href: buildLinkWithQuery({ page: targetPage || null, id: null }) },
      text,
    );
  const description = lastPage
    ? `${formatCount(total, noun)}, page ${page + 1} of ${lastPage + 1}`
    : formatCount(total, noun);
  return h(
    ".pager",
    lastPage > 0 && createPageLink(Math.min(page - 1, lastPage), "‹ Back", page > 0),
    h("span", description),
    lastPage > 0 && createPageLink(page + 1, "More ›", page < lastPage),
  );
}

// Return a function that loads and renders into `container`, discarding superseded responses.
export function createLoader(container) {
  let latestRequestId = 0;
  return async (load, render) => {
    const requestId = ++latestRequestId;
    container.ariaBusy = true;
    try {
      const result = await load();
      if (requestId === latestRequestId) setChildren(container, render(result));
    } catch (error) {
      const retryButton = h(
        "button",
        { onclick: () => dispatchEvent(new Event("retry")) },
        "Try again",
      );
      if (requestId === latestRequestId) {
        setChildren(container, h(".empty", h("p", error.message), retryButton));
      }
    }
    if (requestId === latestRequestId) container.ariaBusy = false;
  };
}
