"use strict";
// The state that the three views share, and how they write numbers and colours.
// All text reaches the page through textContent, so none of it is ever read as markup.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const count = (number) => number.toLocaleString("en");

const state = {
  item: 0,
  sheet: data.first, // a head, or the mean of the traced heads
  direction: "from", // the selection is of queries, or with "to", of keys
  anchor: 0,
  cursor: 0,
  view: null, // the matrix's centre row, centre key and span, or null for all of it
  cell: null, // the keyboard's cursor in the matrix
  order: "position",
};
const views = [];

function update(changes) {
  Object.assign(state, changes);
  for (const view of views) view();
}

const item = () => data.items[state.item];
const sheet = () => item().sheets[state.sheet];
const axesOf = (own) => own.axes.map((number) => item().axes[number]);
const selection = () => [Math.min(state.anchor, state.cursor), Math.max(state.anchor, state.cursor) + 1];
const positionOf = (axis, index) => (Array.isArray(axis.positions) ? axis.positions[index] : axis.positions + index);
const shortName = ({ layer, head }) => (layer === null ? "mean" : `${layer}.${head}`);
const nameOf = ({ layer, head }) => (layer === null ? "Mean of the traced heads" : `Layer ${layer}, head ${head}`);

function labelOf(axis, index) {
  const text = axis.tokens?.[index] ?? String(positionOf(axis, index));
  const label = text.replaceAll("\n", "\u21b5").trim().replace(/[\0-\x1f\ufffe\uffff]/g, "\ufffd").toWellFormed();
  return label || (text ? "\u2423" : "\u00b7");
}

function add(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

function addToken(parent, axis, index) {
  if (axis.tokens) add(parent, "bdi", `\u201c${labelOf(axis, index)}\u201d`);
  parent.append(axis.tokens ? ` (${count(positionOf(axis, index))})` : count(positionOf(axis, index)));
}

function weightText(value, isShare) {
  if (!isShare) return value === 0 ? "0" : Math.abs(value) < 0.001 ? value.toExponential(2) : value.toPrecision(3);
  const percent = 100 * value;
  return `${percent && percent < 0.001 ? percent.toExponential(1) : +percent.toPrecision(3)}%`;
}

function isDark() {
  const { theme } = document.documentElement.dataset;
  return theme ? theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
}

// Each runs from the paper's colour at 0, and changes steadily in lightness.
const RAMPS = {
  light: {
    shares: [[255, 255, 255], [190, 218, 240], [92, 160, 212], [28, 96, 168], [8, 32, 88]],
    signed: [[16, 72, 148], [132, 184, 228], [255, 255, 255], [248, 178, 88], [158, 62, 0]],
  },
  dark: {
    shares: [[20, 23, 28], [34, 66, 122], [98, 122, 146], [196, 172, 98], [255, 240, 110]],
    signed: [[160, 208, 255], [40, 98, 170], [20, 23, 28], [168, 98, 10], [255, 212, 110]],
  },
};

// A scale from weights to colours. A power below 1 keeps small weights visible.
class Scale {
  constructor(isShare, limit, power, dark = isDark()) {
    Object.assign(this, { isShare, limit: limit || 1, power });
    this.stops = RAMPS[dark ? "dark" : "light"][isShare ? "shares" : "signed"];
  }

  strength(value) {
    return Math.min(1, Math.abs(value) / this.limit) ** this.power || 0;
  }

  // Five labels, evenly spaced along the ramp.
  ticks() {
    const places = this.isShare ? [0, 0.25, 0.5, 0.75, 1] : [-1, -0.5, 0, 0.5, 1];
    const valueAt = (place) => Math.sign(place) * Math.abs(place) ** (1 / this.power) * this.limit;
    return places.map((place) => weightText(+valueAt(place).toPrecision(2), this.isShare));
  }

  image(values, columns, factor = () => 1) {
    const image = new ImageData(columns, values.length / columns), last = this.stops.length - 1;
    values.forEach((value, cell) => {
      const strength = this.strength(value * factor(Math.floor(cell / columns)));
      const place = last * (this.isShare ? strength : (1 + (value < 0 ? -strength : strength)) / 2);
      const low = Math.min(Math.floor(place), last - 1), from = this.stops[low], to = this.stops[low + 1];
      for (let part = 0; part < 3; part++) image.data[4 * cell + part] = from[part] + (to[part] - from[part]) * (place - low);
      image.data[4 * cell + 3] = 255;
    });
    return image;
  }

  showIn(element, colours = this.stops.map((stop) => `rgb(${stop})`)) {
    element.replaceChildren();
    element.style.setProperty("--ramp", `linear-gradient(to right, ${colours})`);
    for (const text of this.ticks()) add(element, "span", text);
  }
}

const largestOf = (values) => values.reduce((most, value) => (Math.abs(value) > most && isFinite(value) ? Math.abs(value) : most), 0);
