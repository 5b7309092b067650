// Selects the view from the URL, and polls the device's live state for it. A view factory returns
// an `element`, and optionally `show(route)`, `update(live)` and `close()`.

import { fetchJson } from "./api.js";
import { updateWakeLock } from "./wake-lock.js";
import { updateBanner } from "./banner.js";
import { createCoverageView } from "./coverage.js";
import { $, setChildren } from "./dom.js";
import { closeDialog } from "./forms.js";
import { createLiveCellView } from "./live-cell.js";
import { createLiveRailView } from "./live-rail.js";
import { createRunListView, createWheelHistoryView } from "./records.js";
import { createRegisterView } from "./register.js";
import { createReviewView } from "./review.js";
import { parseRoute } from "./router.js";
import { createRunView } from "./run.js";

const POLL_INTERVAL_MS = 500;
const POLL_TIMEOUT_MS = 3000;
const COUNT_INTERVAL_MS = 5000;
const RECORD_VIEWS = {
  run: createRunView,
  wheel: createWheelHistoryView,
  defects: createRegisterView,
  coverage: createCoverageView,
};
let live = null;
let view = null;
let currentFactory = null;
let countedAtMs = -Infinity;
let countedKey = "";

function getViewFactory({ section, parts }) {
  if (section === "review") return createReviewView;
  if (section === "records") return RECORD_VIEWS[parts[0]] ?? createRunListView;
  if (section === "live" && live.status) {
    return live.status.task === "rail" ? createLiveRailView : createLiveCellView;
  }
  return null;
}

function showCurrentRoute() {
  if (!live) return;
  const route = parseRoute();
  const factory = getViewFactory(route);
  if (!factory) return location.replace(live.office ? "#/review" : "#/live");
  closeDialog();
  for (const tab of document.querySelectorAll("[data-place]")) {
    tab.ariaCurrent = tab.dataset.place === route.section ? "page" : null;
  }
  if (factory !== currentFactory) {
    view?.close?.();
    [view, currentFactory] = [factory(), factory];
    setChildren($("main"), view.element);
  }
  view.show?.(route);
  view.update?.(live);
}

async function refreshUnreviewedCount() {
  countedAtMs = performance.now();
  const { alarms } = await fetchJson("unreviewed");
  Object.assign($("#unreviewed"), { textContent: alarms.toLocaleString("en"), hidden: !alarms });
}

async function pollLiveState() {
  const isFirstPoll = !live;
  live = await fetchJson("live", {}, POLL_TIMEOUT_MS);
  const { status, office } = live;
  updateBanner(live);
  updateWakeLock(Boolean(status && (status.run || status.task === "wheel")));
  $("#box").textContent = status ? `flawd · ${status.box}` : `flawd · ${office}`;
  $("[data-place=live]").hidden = $("#sound").hidden = !status;
  if (isFirstPoll) showCurrentRoute();
  else if (!document.hidden) view?.update?.(live);
  const countKey = `${status?.counts.alarm} ${status?.counts.review} ${status?.run}`;
  const elapsedMs = performance.now() - countedAtMs;
  if (
    elapsedMs > 4 * COUNT_INTERVAL_MS ||
    (countKey !== countedKey && elapsedMs > COUNT_INTERVAL_MS / 5)
  ) {
    countedKey = countKey;
    refreshUnreviewedCount().catch(() => {});
  }
}

(function runPollLoop() {
  pollLiveState()
    .catch((error) => error.isNetworkError || console.error(error))
    .finally(() => setTimeout(runPollLoop, POLL_INTERVAL_MS));
})();
addEventListener("hashchange", showCurrentRoute);
addEventListener("retry", () => {
  currentFactory = null;
  showCurrentRoute();
});
addEventListener("reviewed", () => refreshUnreviewedCount().catch(() => {}));
