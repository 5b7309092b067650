// Shared plotting code: high-DPI canvas setup, axis ticks, and pan, zoom and box gestures.

export const TEXT_COLOUR = "#11181f";
export const GRID_COLOUR = "#c9d0d6";
export const MARKER_COLOUR = "#c800a0";
export const FONT = "12px system-ui, sans-serif";

export function prepareCanvas(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(context, { font: FONT, textBaseline: "middle" });
  return { context, width, height };
}

// Return about `count` round tick values between `from` and `to`.
export function computeTicks(from, to, count) {
  const [low, high] = [Math.min(from, to), Math.max(from, to)];
  const roughStep = (high - low) / Math.max(count, 1);
  const power = 10 ** Math.floor(Math.log10(roughStep));
  const step = [1, 2, 5, 10].map((value) => value * power).find((value) => value >= roughStep);
  if (!step) return [];
  const firstIndex = Math.ceil(low / step);
  return Array.from(
    { length: Math.floor(high / step) - firstIndex + 1 },
    (_, index) => (firstIndex + index) * step,
  );
}

export function drawLine(context, colour, ...points) {
  context.strokeStyle = colour;
  context.beginPath();
  for (const [x, y] of points) context.lineTo(x, y);
  context.stroke();
}

export function drawText(context, text, x, y, align = "center", colour = TEXT_COLOUR) {
  Object.assign(context, { textAlign: align, fillStyle: colour });
  context.fillText(text, x, y);
}

// onDrag(from, to, start) and onRelease(start, end) receive points. In onZoom(factor, x), a factor
// above 1 zooms out.
export function bindGestures(canvas, { onDrag, onZoom, onRelease, onHover }) {
  const pointers = new Map();
  const getPoint = (event) => ({ x: event.offsetX, y: event.offsetY });
  let start = null;
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, getPoint(event));
    start = pointers.size === 1 ? getPoint(event) : null;
    onHover?.(getPoint(event));
  };
  canvas.onpointermove = (event) => {
    const previous = pointers.get(event.pointerId);
    const current = getPoint(event);
    onHover?.(current);
    if (!previous) return;
    pointers.set(event.pointerId, current);
    const [, otherPointer] = [...pointers].find(([id]) => id !== event.pointerId) ?? [];
    if (otherPointer) {
      onZoom?.(
        Math.max(Math.abs(previous.x - otherPointer.x), 20) /
          Math.max(Math.abs(current.x - otherPointer.x), 20),
        otherPointer.x,
      );
    } else onDrag?.(previous, current, start ?? current);
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => {
    pointers.delete(event.pointerId);
    if (start && event.type === "pointerup") onRelease?.(start, getPoint(event));
    start = null;
  };
  canvas.onwheel =
    onZoom &&
    ((event) => {
      event.preventDefault();
      onZoom(1.0015 ** event.deltaY, event.offsetX);
    });
}
