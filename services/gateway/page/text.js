// Puts text and numbers into elements. What the server says reaches the page only as text, and the
// policy in page.c makes the browser refuse any other way.

const $ = (selector, parent = document) => parent.querySelector(selector);

// Leaves unchanged text alone, so that a selection in it lasts.
function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Gives `parent` a copy of the template for each item.
function fill(parent, template, items, draw) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  while (parent.children.length < items.length)
    parent.append($(template).content.firstElementChild.cloneNode(true));
  items.forEach((item, i) => draw(parent.children[i], item));
}

// Numbers. Each of these makes a dash of null.

const known = (format) => (value) => (value == null ? "–" : format(value));
const sum = (values) => values.reduce((total, value) => total + value, 0);
const count = known((value) => Math.round(value).toLocaleString("en"));
const rough = known((value) => (value >= 100 ? count(value) : value.toFixed(value >= 10 ? 1 : 2)));
const percent = known((share) => `${Math.round(100 * share)}%`);
const milliseconds = known((ms) => (ms < 1000 ? `${count(ms)} ms` : `${rough(ms / 1000)} s`));
const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

const bytes = known((value) =>
  value < 2 ** 30 ? `${count(value / 2 ** 20)} MiB` : `${rough(value / 2 ** 30)} GiB`,
);

const duration = known((seconds) => {
  const units = Object.entries({ d: 86400, h: 3600, min: 60 });
  const [unit, size] = units.find(([, length]) => seconds >= 2 * length) ?? ["s", 1];
  return `${Math.floor(seconds / size)} ${unit}`;
});
