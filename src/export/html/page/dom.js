// The document, and helpers for elements. Names only ever become text nodes.

/** @param {string} id */
function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @type {Page} */
const page = JSON.parse(byId("document").textContent ?? "");
const stepCount = page.times.length - 1;

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {(Node | string)[]} children
 */
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/**
 * Returns a button that gets the focus back when it is drawn anew, by its `key`.
 * @param {string} key
 * @param {() => void} onClick
 * @param {(Node | string)[]} children
 */
function button(key, onClick, ...children) {
  const node = element("button", "", ...children);
  node.type = "button";
  node.dataset.key = key;
  node.addEventListener("click", onClick);
  return node;
}

/**
 * Shows lines of text beside the pointer, or hides them if there are none.
 * @param {MouseEvent} event
 * @param {string[]} lines
 */
function showTooltip(event, lines) {
  const tooltip = byId("tooltip");
  tooltip.hidden = lines.length === 0;
  tooltip.textContent = lines.join("\n");
  const left = Math.min(event.clientX + 14, document.documentElement.clientWidth - tooltip.offsetWidth - 6);
  const fitsBelow = event.clientY + 18 + tooltip.offsetHeight < window.innerHeight;
  tooltip.style.left = `${Math.max(left, 0)}px`;
  tooltip.style.top = `${fitsBelow ? event.clientY + 18 : event.clientY - tooltip.offsetHeight - 8}px`;
}

/** @param {number} rate */
function formatRate(rate) {
  if (rate > 0 && rate < 0.0005) return "<0.001";
  return rate.toFixed(rate < 10 ? 3 : rate < 1000 ? 1 : 0);
}

/** @param {number} change */
function formatChange(change) {
  return (change < 0 ? "−" : "+") + formatRate(Math.abs(change)).replace("<0.001", "0.000");
}

/**
 * @param {number} part
 * @param {number} whole
 */
function formatShare(part, whole) {
  return `${(whole > 0 ? (100 * part) / whole : 0).toFixed(1)}%`;
}

/** @param {StepRange} range */
function formatRange([first, end]) {
  return `${page.times[first]} to ${page.times[end]}`;
}
