// Builds elements, and brings the document up to date without replacing what the reader is using.
// Text only ever enters the page as text nodes, never as markup.

const HANDLERS = ["onclick", "onpointermove", "onpointerdown", "onpointerleave", "onfocus", "onblur", "onkeydown"];

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  const shown = children.flat(Infinity).filter((child) => isKnown(child) && child !== false);
  made.append(...shown.map((child) => (child instanceof Node ? child : printable(child))));
  return made;
}

function withAttributes(made, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) made[name] = value;
    else if (name === "style") Object.assign(made.style, value); // the page's policy forbids the attribute
    else made.setAttribute(name, value);
  }
  return made;
}

const vector = (tag, attributes) => withAttributes(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);
const keyed = (key, made) => withAttributes(made, { "data-key": key });
const link = (href, ...children) => withAttributes(element("a", "", children), { href });
const button = (className, onclick, ...children) => withAttributes(element("button", className, children), { type: "button", onclick });
const card = (key, title, ...children) => keyed(key, element("section", key, title && element("h3", "", title), children));
// perfd's own sentences put commands between backticks.
const sentence = (text) => text.split(/`(perfd [a-z]+|dmesg)`/).map((part, n) => (n % 2 ? element("code", "", part) : part));

// Makes `parent`'s children equal to `fresh`. Nodes that stay keep their selection, focus and scroll position.
function patch(parent, fresh) {
  const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? node.getAttribute?.("class")}`;
  const spare = new Map();
  for (const node of [...parent.childNodes].reverse()) {
    if (!spare.has(identity(node))) spare.set(identity(node), []);
    spare.get(identity(node)).push(node);
  }
  const wanted = fresh.map((node) => updated(spare.get(identity(node))?.pop(), node));
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function updated(old, fresh) {
  if (!old) return fresh;
  if (old instanceof Text) {
    if (old.data !== fresh.data) {
      const { length } = old; // assigning to `data` would drop a selection of this text
      old.insertData(0, fresh.data);
      old.deleteData(fresh.length, length);
    }
    return old;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue; // the reader opens and closes
    if (name === "style") old.style.cssText = fresh.style.cssText;
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = fresh[name];
  patch(old, [...fresh.childNodes]);
  return old;
}

// What the reader has chosen, such as the order of a table. The page and the report both define `draw`.
const choices = new Map();

function choose(key, value) {
  choices.set(key, value);
  draw();
}

// One tooltip serves all. It lies outside the part of the document that is patched.
const tip = withAttributes(element("div", "tip"), { role: "status", hidden: "" });
const dot = withAttributes(element("div", "dot"), { hidden: "" });
document.body.append(tip, dot);

function showTip(x, y, children, hasDot = false) {
  tip.replaceChildren(...children);
  Object.assign(tip.style, { left: 0, top: 0 });
  [tip.hidden, dot.hidden] = [false, !hasDot];
  const left = Math.max(8, Math.min(x - tip.offsetWidth / 2, document.documentElement.clientWidth - tip.offsetWidth - 8));
  const above = y - tip.offsetHeight - 10;
  Object.assign(tip.style, { left: `${left + scrollX}px`, top: `${(above < 8 ? y + 28 : above) + scrollY}px` });
  Object.assign(dot.style, { left: `${x + scrollX}px`, top: `${y + scrollY}px` });
}

function hideTip(event) {
  const isALiftedFinger = event?.type === "pointerleave" && event.pointerType === "touch";
  if (!isALiftedFinger) tip.hidden = dot.hidden = true;
}
addEventListener("pointerdown", hideTip, { capture: true });
addEventListener("keydown", (event) => event.key === "Escape" && hideTip());

// Shows `text` on hover, tap or focus.
function explained(made, text) {
  const show = ({ currentTarget }) => {
    const box = currentTarget.getBoundingClientRect();
    showTip(box.left + box.width / 2, box.top, [printable(text)]);
  };
  const handlers = { onpointermove: show, onpointerdown: show, onfocus: show, onpointerleave: hideTip, onblur: hideTip };
  return withAttributes(made, { ...handlers, "aria-description": printable(text) });
}

const term = (name, text) => explained(withAttributes(element("span", "term", name), { tabindex: 0 }), text);

// A column has a `title`, `classes`, and a `value` of a row to sort by. `show` makes a cell of that value.
function table(name, columns, rows, { keyOf, most = Infinity }) {
  const order = choices.get(`order of ${name}`);
  const by = columns.find((column) => column.title === order?.title);
  const sorted = by ? [...rows].sort(comparing(by.value, order.sign)) : rows;
  const shown = choices.get(`all of ${name}`) ? sorted : sorted.slice(0, most);
  const head = columns.map(({ title, classes = "", isLargestFirst }) => {
    const sign = title === by?.title ? -order.sign : isLargestFirst ? -1 : 1;
    const sorter = button(FIGURES.has(title) ? "term" : "", () => choose(`order of ${name}`, { title, sign }), title);
    const cell = element("th", classes, FIGURES.has(title) ? explained(sorter, FIGURES.get(title)) : sorter);
    return withAttributes(cell, title === by?.title ? { "aria-sort": order.sign > 0 ? "ascending" : "descending" } : {});
  });
  const cells = (row) => columns.map(({ classes, value, show = known(String) }) => element("td", classes, show(value(row), row)));
  const body = shown.map((row) => keyed(keyOf(row), element("tr", "", cells(row))));
  return [
    element("div", "scroll", element("table", "", element("thead", "", element("tr", "", head)), element("tbody", "", body))),
    shown.length < rows.length && button("more", () => choose(`all of ${name}`, true), `Show all ${whole(rows.length)}`),
  ];
}

const numbers = (title, value, show, classes = "") => ({ title, value, show, classes: `number ${classes}`, isLargestFirst: true });
const collator = new Intl.Collator("en", { numeric: true });

// Unknown values come last in both directions.
const comparing = (value, sign = 1) => (one, other) => {
  const [a, b] = [value(one), value(other)].map((each) => (each === "" ? null : each));
  if (!isKnown(a) || !isKnown(b)) return isKnown(b) - isKnown(a);
  return sign * (typeof a === "string" ? collator.compare(a, b) : a - b);
};
