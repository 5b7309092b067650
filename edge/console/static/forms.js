// Forms, dialogs and notices. Dialogs open below the banner, so that it stays visible.

import { createIdempotentPost } from "./api.js";
import { $, createField, h } from "./dom.js";

const NOTICE_DURATION_MS = 8000;
let noticeTimer;

export function showNotice(text) {
  const element = Object.assign($("#notice"), { textContent: text, hidden: false });
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (element.hidden = true), NOTICE_DURATION_MS);
}

export function createNameField() {
  const input = h("input", {
    name: "name",
    maxLength: 200,
    value: localStorage.getItem("name") ?? "",
  });
  input.oninput = () => localStorage.setItem("name", input.value);
  input.dataset.requiredMessage = "Enter your name.";
  return createField("Name", input);
}

export const createNoteField = () =>
  createField("Note", h("input", { name: "note", maxLength: 4000, autocomplete: "off" }));

function readFormValues(form) {
  const controls = [...form.elements].filter((control) => control.name);
  const invalidControl = controls.find(
    (control) =>
      control.validity.badInput || (control.dataset.requiredMessage && !control.value.trim()),
  );
  invalidControl?.focus();
  if (invalidControl) {
    throw new Error(
      invalidControl.validity.badInput
        ? "That is not a number."
        : invalidControl.dataset.requiredMessage,
    );
  }
  const getValue = (control) =>
    ({ number: control.valueAsNumber, checkbox: control.checked })[control.type] ?? control.value;
  return Object.fromEntries(
    controls.filter((control) => control.value).map((control) => [control.name, getValue(control)]),
  );
}

// `save` receives the form's values and a POST function. The input is kept until the save
// succeeds.
export function bindSubmitHandler(form, save) {
  const post = createIdempotentPost();
  const output = $("output", form);
  form.noValidate = true;
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (form.ariaBusy === "true") return;
    const buttons = [...form.querySelectorAll("button:not([type=button])")];
    try {
      const values = readFormValues(form);
      form.ariaBusy = true;
      for (const button of buttons) button.disabled = true;
      Object.assign(output, { textContent: "Saving…", className: "" });
      await save(values, post, event.submitter?.value);
    } catch (error) {
      Object.assign(output, { textContent: error.message, className: "wrong" });
      form.ariaBusy = false;
      for (const button of buttons) button.disabled = false;
    }
  };
}

export function closeDialog() {
  $(".veil")?.remove();
  $("main").inert = false;
}

addEventListener("keydown", ({ key }) => {
  if (key === "Escape") closeDialog();
});

export function openDialog({ title, warning, fields = [], action, save }) {
  closeDialog();
  const form = h(
    "form.dialog",
    { role: "dialog", ariaLabel: title },
    h("h2", title),
    h("p.warning", { hidden: !warning }, warning),
    h(".fields", fields),
    h("output"),
    h(
      "p.buttons",
      h("button.main", action),
      h("button", { type: "button", onclick: closeDialog }, "Cancel"),
    ),
  );
  bindSubmitHandler(form, async (values, post) => {
    await save(values, post, form);
    if (form.isConnected) closeDialog();
  });
  $("main").inert = true;
  $("#stage").append(h(".veil", form));
  form.elements[0].focus({ preventScroll: true });
  return form;
}
