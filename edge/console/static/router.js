// Hash routing. Each view has a URL, #/section/part?query, so that Back and reload work.

import { buildUrl } from "./api.js";

export function parseRoute() {
  const [path, query] = location.hash.slice(2).split("?");
  const [section, ...parts] = path.split("/");
  return { section, parts, query: Object.fromEntries(new URLSearchParams(query)) };
}

export const buildLink = (path, query) => `#/${buildUrl(path, query)}`;

// Navigate to the current view with `values` merged into its query. With `replace`, no history
// entry is added.
export function updateQuery(values, replace = false) {
  const { section, parts, query } = parseRoute();
  const url = buildLink([section, ...parts].join("/"), { ...query, ...values });
  if (replace) location.replace(url);
  else location.hash = url;
}

export function buildLinkWithQuery(values) {
  const { section, parts, query } = parseRoute();
  return buildLink([section, ...parts].join("/"), { ...query, ...values });
}
