// The device's diagnostic summary, with problems listed first.

import { hasWakeLock } from "./wake-lock.js";
import { h } from "./dom.js";

export function renderDeviceStatus(status) {
  const outputs = Object.entries(status.outputs).map(([name, { waiting, oldest_s, fault }]) =>
    fault ? h("b", `✕ ${name}: ${fault}; ${waiting} waiting, ${oldest_s} s`) : `✓ ${name}`,
  );
  const maySleep = (status.run || status.task === "wheel") && !hasWakeLock();
  const parts = [
    status.gpu_fallback && h("b", "✕ The GPU has failed"),
    ...outputs,
    maySleep &&
      h("b", isSecureContext ? "The screen may sleep" : "The screen may sleep: that needs HTTPS"),
    `lag ${status.task === "rail" ? `${status.lag_m} m` : `${status.lag_s} s`}`,
    `${status.bundle} on ${status.engine}, trained on ${status.trained_on} data`,
  ];
  return parts.filter(Boolean).map((part) => h("span", part));
}
