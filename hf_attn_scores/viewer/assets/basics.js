// The state that the three views share, and how they write names, numbers and colours.
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

const state = {
  item: 0,
  sheet: data.first, // a head, or the mean of the traced heads
  direction: "from", // the selection is of queries, or with "to", of keys
  anchor: 0,
  cursor: 0,
  view: null, // the matrix's centre row, centre key and span, or null for all of it
  cell: null, // the keyboard's cursor in the matrix
  order: "position",
  colours: "view", // the matrix's scale fits what is in sight, or with "all", every possible value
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
// What a map's record does not tell goes by its place in what was given, in brackets.
function positionText(axis, index) {
  const position = positionOf(axis, index);
  return position < 0 || axis.by_place ? `[${count(position < 0 ? index : position)}]` : count(position);
}

const addressOf = ({ address, layer, head }) => address ?? (layer === null ? "mean" : `${layer}.${head}`);
const shortName = (own) => own.label ?? addressOf(own);
const nameOf = ({ name, layer, head }) => name ?? (layer === null ? "Mean of the traced heads" : `Layer ${layer}, head ${head}`);

// A character that takes several tokens is shown by the last of them, and the others are empty.
function holderOf({ tokens }, index) {
  let holder = index;
  while (tokens?.[holder] === "" && holder - index < 32) holder++;
  return tokens?.[holder] ? holder : index;
}

// The token on which another's weight can be seen: an accent or a Thai vowel has no width of its own.
function carrierOf(axis, index) {
  let carrier = holderOf(axis, index);
  const hasNoWidth = (at) => /^[\p{Mn}\p{Me}\u200d]*$/u.test(axis.tokens?.[at] ?? "0");
  while (carrier > 0 && index - carrier < 32 && hasNoWidth(carrier)) carrier--;
  return hasNoWidth(carrier) ? index : carrier;
}

function labelOf(axis, index) {
  const holder = holderOf(axis, index), text = axis.tokens?.[holder] ?? positionText(axis, index);
  const label = text.replaceAll("\n", "\u21b5").trim().replace(/[\0-\x1f\ufffe\uffff]/g, "\ufffd").toWellFormed();
  return (holder === index ? label || "\u2423" : `(${[...label][0] ?? "\u2423"})`).replace(/^(\(?)(\p{M})/u, "$1\u25cc$2");
}

function addToken(parent, axis, index) {
  if (axis.tokens) parent.append("\u201c"), add(parent, "bdi", labelOf(axis, index)), parent.append("\u201d");
  parent.append(axis.tokens ? ` (${positionText(axis, index)})` : positionText(axis, index));
}

// The positions of a stretch of an axis, which need not be consecutive.
function stretchText(axis, [first, last]) {
  const some = Array.isArray(axis.positions) ? axis.positions.slice(first, last) : [];
  const isInOrder = some.every((each, n) => each >= 0 && (!n || each > some[n - 1]));
  if (!isInOrder) return `[${count(first)}] to [${count(last - 1)}]`;
  const hasGaps = some.length && some.at(-1) - some[0] >= some.length;
  return `${positionText(axis, first)} to ${positionText(axis, last - 1)}${hasGaps ? " with gaps" : ""}`;
}

function weightText(value, isShare) {
  if (!isShare) return value === 0 ? "0" : Math.abs(value) < 0.001 ? value.toExponential(2) : value.toPrecision(3);
  const percent = 100 * value;
  return `${percent && percent < 0.001 ? percent.toExponential(1) : +percent.toPrecision(3)}%`;
}

// Each runs from the paper's colour at 0, and changes steadily in lightness.
const RAMPS = {
  light: {
    positive: [[255, 255, 255], [190, 218, 240], [92, 160, 212], [28, 96, 168], [8, 32, 88]],
    signed: [[16, 72, 148], [132, 184, 228], [255, 255, 255], [248, 178, 88], [158, 62, 0]],
  },
  dark: {
    positive: [[20, 23, 28], [34, 66, 122], [98, 122, 146], [196, 172, 98], [255, 240, 110]],
    signed: [[160, 208, 255], [40, 98, 170], [20, 23, 28], [168, 98, 10], [255, 212, 110]],
  },
};

// A scale from weights to colours. A power below 1 keeps small weights visible.
class Scale {
  constructor({ isShare, isSigned, limit, power, isClipped = false, dark = isDark() }) {
    Object.assign(this, { isShare, isSigned, limit: limit || 1, power, isClipped });
    this.stops = RAMPS[dark ? "dark" : "light"][isSigned ? "signed" : "positive"];
  }

  strength(value) {
    return Math.min(1, Math.abs(value) / this.limit) ** this.power || 0;
  }

  // Five labels, evenly spaced along the ramp.
  ticks() {
    const places = this.isSigned ? [-1, -0.5, 0, 0.5, 1] : [0, 0.25, 0.5, 0.75, 1];
    const valueAt = (place) => Math.sign(place) * Math.abs(place) ** (1 / this.power) * this.limit;
    const beyond = this.isClipped ? { 1: "\u2265 ", [-1]: "\u2264 " } : {};
    return places.map((place) => (beyond[place] ?? "") + weightText(+valueAt(place).toPrecision(2), this.isShare));
  }

  image(values, columns, factor = () => 1) {
    const image = new ImageData(columns, values.length / columns), last = this.stops.length - 1;
    values.forEach((value, cell) => {
      const strength = this.strength(value * factor(Math.floor(cell / columns)));
      const place = last * (this.isSigned ? (1 + (value < 0 ? -strength : strength)) / 2 : strength);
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

const hasNegative = (values) => values.some((value) => value < 0);
const largestOf = (values) => values.reduce((most, value) => (Math.abs(value) > most && isFinite(value) ? Math.abs(value) : most), 0);
