"use strict";
// All text reaches the page through textContent, so none of it is ever read as markup.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const notes = [];
const percent = (share) => `${(100 * share).toFixed(share < 0.001 ? 2 : 1)}%`;
const count = (number) => number.toLocaleString("en");

function add(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

function addRow(list, share, text, onClick) {
  const button = add(add(list, "li"), "button");
  add(button, "b", percent(share));
  add(button, "span", text);
  button.onclick = onClick;
}

function showReading() {
  const context = byId("context"), minimap = byId("minimap");
  const pieces = data.context.map((text) => add(context, "span", text));
  const holder = data.answer ? byId("answer") : context;
  const tokens = data.answer ? data.answer.map((text) => add(holder, "span", text)) : pieces;
  const positions = new Map(tokens.map((token, index) => [token, index]));
  let anchor = 0, cursor = 0, lit = [], selected = [];

  const scrollTo = (piece) => context.scrollTo(0, pieces[piece].offsetTop - context.clientHeight / 2);

  function drawMinimap() {
    const width = (minimap.width = minimap.clientWidth * devicePixelRatio);
    const height = (minimap.height = minimap.clientHeight * devicePixelRatio);
    const pen = minimap.getContext("2d"), style = getComputedStyle(minimap), band = 4 * devicePixelRatio;
    const bands = new Map();
    for (const [piece, weight] of lit) {
      const index = Math.floor(((pieces[piece].offsetTop / context.scrollHeight) * height) / band);
      bands.set(index, (bands.get(index) ?? 0) + weight);
    }
    const largest = Math.max(...bands.values());
    pen.fillStyle = style.color;
    for (const [index, weight] of bands) pen.fillRect(0, index * band, width * Math.sqrt(weight / largest), band);
    pen.strokeStyle = style.caretColor;
    const scale = height / context.scrollHeight;
    pen.strokeRect(1, context.scrollTop * scale, width - 2, context.clientHeight * scale);
  }

  function select(from, to) {
    [anchor, cursor] = [from, to];
    const first = Math.min(from, to), last = Math.max(from, to), totals = new Map();
    for (const token of selected) token.removeAttribute("aria-selected");
    selected = tokens.slice(first, last + 1);
    for (const token of selected) token.setAttribute("aria-selected", "true");
    for (const [piece, weight] of data.weights.slice(first, last + 1).flat())
      totals.set(piece, (totals.get(piece) ?? 0) + weight / selected.length);
    for (const [piece] of lit) for (const name of ["data-weight", "title"]) pieces[piece].removeAttribute(name);
    lit = [...totals].sort((a, b) => b[1] - a[1]);
    for (const [piece, weight] of lit) {
      pieces[piece].dataset.weight = weight;
      pieces[piece].title = percent(weight);
      pieces[piece].style.setProperty("--strength", `${100 * Math.sqrt(weight / lit[0][1])}%`);
    }
    byId("largest").textContent = percent(lit[0]?.[1] ?? 0);
    byId("strongest").replaceChildren();
    for (const [piece, weight] of lit.slice(0, 4))
      addRow(byId("strongest"), weight, JSON.stringify(data.context[piece]), () => scrollTo(piece));
    if (data.answer && lit.length) scrollTo(lit[0][0]);
    drawMinimap();
  }

  const selectAtFirst = () => select(data.answer ? 0 : tokens.length - 1, tokens.length - 1);
  holder.onpointerdown = ({ target, shiftKey }) => {
    if (positions.has(target)) select(shiftKey ? anchor : positions.get(target), positions.get(target));
  };
  holder.onpointerover = ({ target, buttons }) => buttons === 1 && positions.has(target) && select(anchor, positions.get(target));
  holder.onkeydown = (event) => {
    const next = { ArrowLeft: cursor - 1, ArrowRight: cursor + 1, Home: 0, End: tokens.length - 1 }[event.key];
    if (event.key === "Escape") selectAtFirst();
    if (next === undefined || !tokens[next]) return;
    event.preventDefault();
    select(event.shiftKey ? anchor : next, next);
    tokens[next].scrollIntoView({ block: "nearest" });
  };
  minimap.onpointerdown = minimap.onpointermove = ({ offsetY, buttons }) => {
    if (buttons) context.scrollTo(0, (offsetY / minimap.clientHeight) * context.scrollHeight - context.clientHeight / 2);
  };
  context.onscroll = drawMinimap;
  addEventListener("resize", drawMinimap);
  byId("theme").addEventListener("click", drawMinimap);

  for (const { first, last, text, score } of data.sources) {
    addRow(byId("sources"), score, text, () => scrollTo(first));
    for (const piece of pieces.slice(first, last)) piece.classList.add("source");
  }
  if (!data.sources.length) add(byId("sources"), "li", "No clear source.");
  if (data.answer) for (const token of tokens) token.role = "option";
  byId("answer-part").hidden = byId("sources-part").hidden = !data.answer;
  context.classList.toggle("selectable", !data.answer);
  byId("how").textContent = `Click or drag over the ${data.answer ? "answer" : "text"}, or use the arrow keys, with Shift for a range.`;
  selectAtFirst();
  if (!data.answer) scrollTo(pieces.length - 1);

  notes.push(`Highlights are the mean of heads ${data.heads.map((head) => head.join(".")).join(", ")} (layer.head).`);
  notes.push(`Of each token's weights the largest ${count(data.kept)} are kept. Attention outside the text is not shown.`);
}

// Dark blue to yellow, rising steadily in lightness.
const STOPS = [[8, 16, 48], [36, 70, 128], [110, 122, 134], [196, 172, 98], [255, 236, 72]];
const COLOURS = Array.from({ length: 256 }, (_, level) => {
  const place = (level / 255) * (STOPS.length - 1), low = Math.min(Math.floor(place), STOPS.length - 2);
  return [...STOPS[low].map((value, i) => value + (STOPS[low + 1][i] - value) * (place - low)), 255];
});

function paint(canvas, { levels, layer }) {
  [canvas.height, canvas.width] = layer.bins;
  const image = new ImageData(canvas.width, canvas.height);
  levels.forEach((level, cell) => image.data.set(COLOURS[level], 4 * cell));
  canvas.getContext("2d").putImageData(image, 0, 0);
}

function showOverview() {
  const grid = byId("grid"), heat = byId("heat");
  const heads = data.layers.flatMap((layer) => {
    const all = Uint8Array.from(atob(layer.levels), (byte) => byte.charCodeAt(0)), size = layer.bins[0] * layer.bins[1];
    return layer.entropy.map((entropy, head) => {
      return { layer, head, entropy, sink: layer.sink[head], levels: all.subarray(head * size, (head + 1) * size) };
    });
  });
  const columns = Math.max(...data.layers.map((layer) => layer.entropy.length));
  grid.style.gridTemplateColumns = `repeat(${columns}, minmax(30px, 72px))`;

  function open(chosen) {
    for (const { button } of heads) [button.ariaPressed, button.tabIndex] = button === chosen.button ? [true, 0] : [false, -1];
    byId("head-name").textContent = `Layer ${chosen.layer.number}, head ${chosen.head}`;
    byId("head-figures").textContent = `entropy ${chosen.entropy.toFixed(2)} nats, sink mass ${percent(chosen.sink)}`;
    paint(heat, chosen);
    heat.onpointermove = ({ offsetX, offsetY }) => {
      const { bins, tokens } = chosen.layer;
      const place = [offsetY / heat.clientHeight, offsetX / heat.clientWidth];
      const bin = place.map((part, axis) => Math.max(0, Math.min(bins[axis] - 1, Math.floor(part * bins[axis]))));
      const span = (axis) => `${count(Math.floor((bin[axis] * tokens[axis]) / bins[axis]))} to ${count(Math.ceil(((bin[axis] + 1) * tokens[axis]) / bins[axis]) - 1)}`;
      const level = chosen.levels[bin[0] * bins[1] + bin[1]];
      const share = level ? `about ${percent(data.faintest ** (1 - level / 255))}` : `under ${percent(data.faintest)}`;
      byId("cell").textContent = `Queries ${span(0)} give keys ${span(1)} ${share}.`;
    };
  }

  for (const each of heads) {
    each.button = add(grid, "button");
    paint(add(each.button, "canvas"), each);
    add(each.button, "span", `${each.layer.number}.${each.head}`);
    each.button.onclick = each.button.onfocus = () => open(each);
  }
  grid.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
    const next = step && grid.children[[...grid.children].indexOf(event.target) + step];
    if (next) event.preventDefault(), next.focus();
  };
  byId("order").onchange = ({ target }) => {
    const key = { position: () => 0, entropy: (each) => each.entropy, sink: (each) => -each.sink }[target.value];
    const sorted = [...heads].sort((a, b) => key(a) - key(b));
    grid.append(...sorted.map((each) => each.button));
    grid.scrollTo(0, 0);
    open(sorted[0]);
  };
  open(heads.find(({ layer, head }) => `${[layer.number, head]}` === `${data.heads[0]}`) ?? heads[0]);
  if (!heads.some((each) => each.sink)) {
    byId("order").lastElementChild.disabled = true;
    notes.push("These heads have no sink logits, so their sink mass is 0.");
  }
  byId("faintest").textContent = percent(data.faintest);
  byId("heat-ramp").style.background = `linear-gradient(to right, ${STOPS.map((stop) => `rgb(${stop})`)})`;
  const [{ tokens, bins }] = data.layers;
  notes.push(`Heat maps pool ${tokens.map(count).join(" × ")} tokens into ${bins.join(" × ")} bins.`);
  notes.push("A cell is the mean share of a row that falls in its keys, on a logarithmic scale.");
}

document.title = byId("title").textContent = data.title;
byId("subtitle").textContent = data.subtitle;
byId("theme").onclick = () => {
  const root = document.documentElement.dataset;
  const isDark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = isDark ? "light" : "dark";
};
if (data.context.length) showReading();
else byId("reading").hidden = true;
if (data.layers.length) showOverview();
else (byId("overview").hidden = true), notes.push("The other heads were not recorded: pass overview=True for those.");
byId("notes").textContent = notes.join(" ");
