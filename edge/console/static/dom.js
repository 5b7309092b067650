// DOM helpers. Text is only ever inserted as text nodes, never as HTML.

export const $ = (selector, root = document) => root.querySelector(selector);

const flattenChildren = (children) =>
  children.flat(Infinity).filter((child) => child || child === 0);

// Create an element in hyperscript style: h("a.chip.high", { href }, "text"). The properties are
// optional.
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  if (rest[0]?.constructor === Object) Object.assign(element, rest.shift());
  element.append(...flattenChildren(rest));
  return element;
}

export function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...flattenChildren(children));
  return element;
}

export function setChildren(parent, ...children) {
  parent.replaceChildren(...flattenChildren(children));
}

// For content refreshed twice a second: replacing a link during a tap would lose the tap.
export function setChildrenIfChanged(parent, ...children) {
  const rendered = h("", ...children);
  if (rendered.innerHTML !== parent.innerHTML) parent.replaceChildren(...rendered.childNodes);
}

export function createDefinitionList(pairs) {
  const nonEmptyPairs = pairs.filter(([, value]) => value || value === 0);
  return h(
    "dl",
    nonEmptyPairs.map(([name, value]) => [h("dt", name), h("dd", value)]),
  );
}

export const createField = (label, control) => h("label", label, control);

// `options` holds [value, label] pairs.
export function createSelect(name, options, value) {
  const select = h(
    "select",
    { name },
    options.map(([value, text]) => h("option", { value }, text)),
  );
  if (options.some(([optionValue]) => optionValue === value)) select.value = value;
  return select;
}
