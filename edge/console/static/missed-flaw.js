// The tool for drawing a box around a flaw that the detector missed.

import { createField, createSelect, h } from "./dom.js";
import { createNameField, createNoteField, openDialog, showNotice } from "./forms.js";
import { MARKER_COLOUR } from "./plot.js";
import { formatName } from "./format.js";

const MIN_BOX_SIZE_PX = 6;

// While the button is pressed, dragging draws a box. `measureBox` converts two points to request
// fields.
export function createBoxTool({ run, classes: getClasses, measureBox, onSaved }) {
  const button = h(
    "button",
    { ariaPressed: false },
    h("span", "Box", h("span.long", " a missed"), " flaw"),
  );
  const isActive = () => button.ariaPressed === "true";
  button.onclick = () => {
    button.ariaPressed = !isActive();
    if (isActive()) showNotice("Drag a box round the flaw's echoes.");
  };

  function drawBox(canvas, start, end) {
    const context = Object.assign(canvas.getContext("2d"), {
      strokeStyle: MARKER_COLOUR,
      lineWidth: 2,
    });
    context.strokeRect(start.x, start.y, end.x - start.x, end.y - start.y);
  }

  function finishBox(start, end) {
    if (
      Math.abs(start.x - end.x) < MIN_BOX_SIZE_PX ||
      Math.abs(start.y - end.y) < MIN_BOX_SIZE_PX
    ) {
      return;
    }
    button.ariaPressed = false;
    const box = measureBox(start, end);
    const classSelect = createSelect("class", [
      ["", "choose"],
      ...getClasses().map((name) => [name, formatName(name)]),
    ]);
    classSelect.dataset.requiredMessage = "Choose its class.";
    openDialog({
      title: "A flaw that flawd missed",
      fields: [createField("Class", classSelect), createNameField(), createNoteField()],
      action: "Save",
      async save(values, post) {
        await post(`runs/${run}/missed`, { ...values, ...box });
        showNotice(
          `It is saved as a confirmed flaw.${"channel" in box ? " The wheel's verdict stands: hold the wheel yourself." : ""}`,
        );
        dispatchEvent(new Event("reviewed"));
        onSaved();
      },
    });
  }
  return { button, isActive, drawBox, finishBox };
}
