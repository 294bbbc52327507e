// The text: choose tokens, and see where they look or what looks at them. For a trace, also their sources.
const MOST_KEYS_CHOSEN = 128, STATEMENTS_SHOWN = 24, MOST_SOURCES = 5, CLEAR_SHARE = 0.05, CLEAR_SHARE_OF_A_REGION = 0.025, FAINTEST = 0.02;

// One axis's tokens, as text and as the patches of `seen` pictures.
class Pane {
  constructor(element, axis, seen = []) {
    Object.assign(this, { element, axis, marked: {}, spans: [], carried: new Map() });
    this.patches = new Map(seen.flatMap((picture) => picture.keys.map((key, number) => [key, { picture, number }])));
    element.replaceChildren();
    element.classList.toggle("long", axis.length - this.patches.size > 5000);
    const headings = new Map(axis.documents), directions = directionsOf(axis.tokens ?? []);
    let block = null, direction = "ltr";
    for (let index = 0; index < axis.length; index++) {
      const text = axis.tokens?.[index] ?? ` ${positionText(axis, index)}`, patch = this.patches.get(index);
      if (headings.has(index)) add(element, "h3", headings.get(index)), (block = null);
      // Blocks, so that the browser lays out only those in sight.
      if (block && (block.childElementCount > (/^\s/.test(text) ? 600 : 2000) && axis.tokens?.[index - 1] !== "")) block = null;
      if (!block || directions.has(index)) block = Object.assign(add(element, "div"), { dir: (direction = directions.get(index) ?? direction) });
      if (patch?.number === 0) addLinkTo(patch.picture, block);
      const span = patch ? patch.picture.addPatch(patch.number, text) : add(block, "span", text);
      span.index = this.spans.push(span) - 1;
      if (patch) continue;
      if (SPECIAL.test(text)) span.className = "special";
      if (!data.trace && /^\s*\n\s*$/.test(text)) span.className = "break";
      if (index % 16 === 0 || !span.previousSibling) block.style.setProperty("--lines", 1 + (block.childElementCount >> 4));
      const carrier = text.charCodeAt(0) < 0x300 ? index : carrierOf(axis, index);
      if (carrier !== index) this.carried.set(carrier, [...(this.carried.get(carrier) ?? []), index]);
      if (text.endsWith("\n") && block.childElementCount > 200) block = null;
    }
  }

  // The token a line above or below: in a picture, the nearest patch of the same size there.
  beside(index, lines) {
    const { picture, number } = this.patches.get(index) ?? {}, box = picture?.boxes[number];
    if (!box) return index + 10 * lines;
    const moved = box.map((edge, side) => edge + (side % 2) * lines * (box[3] - box[1]));
    const fits = picture.boxes.map((other) => sharedArea(moved, other) / Math.max(areaOf(moved), areaOf(other))), best = largestOf(fits);
    return best > 0.5 ? picture.keys[fits.indexOf(best)] : picture.keys.at(lines < 0 ? 0 : -1) + lines;
  }

  // Gives a class to these stretches of tokens, and to no others.
  mark(name, stretches) {
    for (const span of this.marked[name] ?? []) span.classList.remove(name);
    this.marked[name] = stretches.flatMap(([first, last]) => (last > first ? this.spans.slice(Math.min(first, carrierOf(this.axis, first)), holderOf(this.axis, last - 1) + 1) : []));
    for (const span of this.marked[name]) span.classList.add(name);
  }

  light(weights, scale) {
    for (const span of this.lit ?? []) span.removeAttribute("data-weight"), span.style.removeProperty("--strength");
    // A character is lit by all of its tokens.
    const shown = weights?.slice() ?? [];
    for (const [carrier, parts] of weights ? this.carried : []) for (const part of parts) shown[carrier] += weights[part];
    Object.assign(this, { weights, shown, scale, lit: weights ? this.spans.filter((_, at) => scale.strength(shown[at]) > FAINTEST) : [] });
    for (const span of this.lit) {
      span.dataset.weight = shown[span.index];
      span.style.setProperty("--strength", `${100 * scale.strength(shown[span.index])}%`);
    }
  }

  // What the pointer is told of a token.
  account(index) {
    const parts = 1 + (this.carried.get(index)?.length ?? 0);
    if (!isExact(sheet()) && !this.shown[index]) return notAmongTheLargest();
    return partialText(this.shown[index], this.scale.isShare, parts) + (parts > 1 ? ` on its ${parts} tokens` : "");
  }

  // Scrolls the pane alone, so that the page stays where it is.
  reveal(index) {
    if (this.patches.has(index)) return data.trace || pictures.turnTo(pictures.all.indexOf(this.patches.get(index).picture));
    for (let tries = 0; tries < 2; tries++) {
      const token = this.spans[index].getBoundingClientRect(), frame = this.element.getBoundingClientRect();
      if (token.top < frame.top || token.bottom > frame.bottom) this.element.scrollTop += token.top - frame.top - frame.height / 3;
    }
  }

  // Scrolls the page too, for a click that asks to see a token.
  bringIntoView(index) {
    this.reveal(index);
    if (this.patches.has(index)) pictures.turnTo(pictures.all.indexOf(this.patches.get(index).picture));
    const { top, bottom } = this.spans[index].getBoundingClientRect();
    if (top < 60 || bottom > innerHeight - 30) scrollBy(0, top - innerHeight / 2);
  }
}

function addLinkTo(picture, block) {
  add(block, "button", `${picture.name || "Picture"}: ${count(picture.keys.length)} tokens`).onclick = () => {
    pictures.turnTo(pictures.all.indexOf(picture));
    picture.element.scrollIntoView({ block: "nearest" });
  };
}

// The tokens at which the direction of the lines changes, each with the new one.
function directionsOf(tokens) {
  const changes = new Map();
  for (let first = 0, end = 1, direction = "ltr"; end <= tokens.length; end++) {
    if (end < tokens.length && !tokens[end - 1].endsWith("\n")) continue;
    const own = directionOf(tokens.slice(first, end).join("")) ?? direction;
    if (own !== direction) changes.set(first, (direction = own));
    first = end;
  }
  return changes;
}

const notAmongTheLargest = () => `not among the ${sheet().detail.width} largest of a row`;

// A sum over several cells of a head that holds only its largest weights may lack some of them.
function partialText(value, isShare, cells = 1) {
  const [first, last] = selection(), isPartial = !isExact(sheet()) && cells * (last - first) > 1;
  return (isPartial ? (isShare ? "at least " : "about ") : "") + weightText(value, isShare);
}

const text = {
  panes: [], // of the queries and of the keys, which may be one
  shown: null,
  block: null,

  get chosenPane() {
    return this.panes[state.direction === "from" ? 0 : 1];
  },

  get litPane() {
    return this.panes[state.direction === "from" ? 1 : 0];
  },

  build() {
    pictures.build();
    const [rows, keys] = axesOf(item().sheets[0]), keyPane = new Pane(byId("keys"), keys, pictures.all.filter((each) => !each.printed));
    this.panes = [rows === keys ? keyPane : new Pane(byId("queries"), rows), keyPane];
    this.builtFor = state.item;
    byId("queries-part").hidden = byId("direction").hidden = false;
    byId(rows === keys ? "queries-part" : "direction").hidden = true;
    byId("keys-title").textContent = data.trace ? "Context" : rows === keys ? "Text" : "Keys";
    for (const pane of new Set(this.panes)) listenTo(pane, pane.element);
    listenTo(keyPane, byId("frames"));
  },

  render() {
    if (this.builtFor !== state.item) this.build();
    const [first, last] = selection(), key = `${[state.item, state.sheet, state.direction, first, last]}`;
    if (key === this.shown) return;
    this.shown = key;
    byId("direction").value = state.direction;
    for (const pane of this.panes) pane.mark("chosen", []), pane.light(null);
    this.chosenPane.mark("chosen", [[first, last]]);
    this.chosenPane.reveal(state.cursor);
    const [rows, keys] = this.panes.map((pane) => pane.axis.length);
    const bins = state.direction === "from"
      ? { row: first, rows: 1, row_step: last - first, key: 0, keys, key_step: 1 }
      : { row: 0, rows, row_step: 1, key: first, keys: 1, key_step: last - first };
    this.block = hasWeights(sheet()) ? new Block(bins) : null;
    this.describe(null);
  },

  show(block) {
    const factor = state.direction === "from" ? block.rowFactor(0) : 1, weights = block.sums.map((sum) => sum * factor);
    const pane = this.litPane, isShare = sheet().shares;
    // A share is drawn as it is, so that a weak best looks weak. Several tokens each look elsewhere, which thins their
    // mean.
    const full = Math.max(state.direction === "from" ? 1 / Math.min(8, block.depth) : 1, Math.min(1, largestOf(weights)));
    const limit = isShare ? full : largestOf(weights);
    pane.light(weights, new Scale({ isShare, isSigned: hasNegative(weights), limit, power: 0.5 }));
    this.describe(weights);
  },

  describe(weights) {
    const [first, last] = selection(), { axis } = this.chosenPane, pane = this.litPane, line = byId("selection");
    for (const id of ["strongest", "outside"]) byId(id).replaceChildren();
    line.replaceChildren(state.direction === "from" ? "" : "What looks at ");
    if (last - first === 1) addToken(line, axis, first);
    else line.append(`${count(last - first)} tokens`);
    line.append(state.direction === "to" ? ":" : last - first === 1 ? " looks at:" : " look, on average, at:");
    if (this.block && !weights) line.append(" reading\u2026");
    if (!this.block) line.textContent = `This file has only a pooled picture of this head. ${WAY_TO_EXACT}`;
    pictures.light(pane === this.panes[1] ? weights : null, sheet().shares);
    if (data.trace) showSources(weights);
    drawMinimap();
    byId("text-scale").hidden = !weights;
    if (!weights) return;
    const strongest = pane.lit.map((span) => span.index).filter((index) => weights[index]).sort((a, b) => Math.abs(weights[b]) - Math.abs(weights[a]));
    for (const index of strongest.slice(0, 5)) {
      const button = add(add(byId("strongest"), "li"), "button");
      add(button, "bdi", labelOf(pane.axis, index));
      add(button, "b", partialText(weights[index], pane.scale.isShare));
      button.onclick = () => pane.bringIntoView(index);
    }
    const rest = 1 - weights.reduce((sum, weight) => sum + weight, 0);
    if (pane.scale.isShare && state.direction === "from" && rest > 0.002) {
      const where = data.trace ? "outside the context: to the question, the template, the answer so far or a sink" : "to a sink, or to keys that are not shown";
      byId("outside").textContent = `${weightText(rest, true)} goes ${where}${isExact(sheet()) ? "" : ", or is in smaller weights"}.`;
    }
    pane.scale.showIn(byId("text-scale"), [...(pane.scale.isSigned ? ["var(--less)"] : []), "transparent", "var(--more)"]);
    if (!data.trace && pane !== this.chosenPane && strongest.length) pane.reveal(strongest[0]);
  },
};

function choose(pane, anchor, cursor) {
  const direction = text.panes[0] === text.panes[1] ? state.direction : pane === text.panes[0] ? "from" : "to";
  if (direction !== state.direction) anchor = cursor;
  if (direction === "to") anchor = clamp(anchor, cursor - MOST_KEYS_CHOSEN + 1, cursor + MOST_KEYS_CHOSEN - 1);
  update({ direction, anchor, cursor });
}

// A click in a JSON value chooses the whole value, and a second click there chooses the token.
function fieldAt(pane, index) {
  const field = pane === text.panes[0] && data.trace?.statements.find((each) => each.field && each.first <= index && index < each.last);
  const isChosen = state.direction === "from" && `${selection()}` === `${[field?.first, field?.last]}`;
  return field && !isChosen ? [field.first, field.last - 1] : null;
}

function listenTo(pane, element) {
  let pressed, origin, before; // the token, the point and the selection at which a gesture began
  let isDragging = false;
  // A touch stays with the element that it began on, so the one under it has to be looked up.
  const under = ({ clientX, clientY }) => {
    const found = document.elementFromPoint(clientX, clientY);
    return element.contains(found) ? found.index : undefined;
  };
  const press = (event) => {
    const field = event.shiftKey ? null : fieldAt(pane, pressed);
    pictures.isWanted = Boolean(field) && event.pointerType !== "mouse"; // a scroll under a pressed mouse would drag
    choose(pane, ...(event.shiftKey ? [state.anchor, pressed] : field ?? [pressed, pressed]));
  };
  element.onpointerdown = (event) => {
    [pressed, origin, before] = [under(event), event, { direction: state.direction, anchor: state.anchor, cursor: state.cursor }];
    isDragging = false;
    if (pressed !== undefined && event.pointerType === "mouse") press(event);
  };
  element.onpointercancel = () => { // the browser has taken the touch as a scroll
    if (pressed !== undefined) update(before);
    pressed = undefined;
  };
  element.onpointerup = (event) => {
    if (pressed !== undefined && event.pointerType !== "mouse" && under(event) === pressed) press(event);
    pressed = undefined;
  };
  element.onpointermove = (event) => {
    const index = under(event);
    if (index === undefined) return;
    const [across, down] = ["clientX", "clientY"].map((axis) => Math.abs(event[axis] - origin?.[axis]));
    if (event.buttons && pressed !== undefined && (isDragging || (index !== pressed && (event.pointerType === "mouse" || across > down)))) {
      isDragging = true;
      if (pane !== text.chosenPane) choose(pane, pressed, pressed);
      choose(pane, pressed, index);
    }
    pane.spans[index].title = pane.weights ? pane.account(index) : "";
  };
  element.onkeydown = (event) => {
    const at = pane === text.chosenPane ? state.cursor : 0, last = pane.axis.length - 1;
    const right = pane.spans[at].parentNode.dir === "rtl" ? -1 : 1;
    const steps = { ArrowLeft: -right, ArrowRight: right, ArrowUp: pane.beside(at, -1) - at, ArrowDown: pane.beside(at, 1) - at, Home: -last, End: last };
    if (event.key === "Escape") update(firstSelection());
    if (!(event.key in steps) || event.altKey || event.metaKey) return;
    event.preventDefault();
    const next = clamp(at + steps[event.key], 0, last);
    choose(pane, event.shiftKey ? state.anchor : next, next);
  };
  element.onscroll = drawMinimap;
}

function firstSelection() {
  const rows = axesOf(item().sheets[0])[0].length, statements = data.trace?.statements ?? [];
  const isOnlyAPicture = item().pictures[0]?.alone; // its class token comes first
  const { first, last } = statements[data.trace?.leading] ?? { first: isOnlyAPicture || data.trace ? 0 : rows - 1 };
  return { direction: "from", anchor: Math.min(first, rows - 1), cursor: clamp((last ?? first + 1) - 1, 0, rows - 1) };
}

function showSources(weights) {
  const { statements, passages } = data.trace, [first, last] = selection(), keys = text.panes[1];
  const isOf = (each) => state.direction === "from" && each.first === first && each.last === last;
  statements.forEach((each) => each.button && (each.button.ariaPressed = isOf(each)));
  byId("sources").replaceChildren();
  byId("remark").textContent = "";
  keys.mark("source", []);
  pictures.mark([]);
  if (state.direction !== "from") byId("remark").textContent = "Choose part of the answer to see its sources.";
  if (!weights || state.direction !== "from") return;
  const statement = sheet().layer === null && statements.find(isOf);
  const regionOf = (passage) => (passages[passage][0] < passages[passage][1] ? null : data.trace.marks?.[passage]);
  const shares = passages.map(([from, to], passage) => {
    const [number, box] = regionOf(passage) ?? [];
    return { passage, score: box ? pictures.all[number].shareIn(box, weights) : weights.subarray(from, to).reduce((a, b) => a + b, 0) };
  });
  // What the chosen tokens copied from earlier in the reply counts for the passages that it first came from.
  const followed = new Map();
  for (let row = first; row < last && sheet().layer === null; row++) {
    for (const [passage, weight] of data.trace.followed?.[row] ?? []) followed.set(passage, (followed.get(passage) ?? 0) + weight / (last - first));
  }
  for (const [passage, weight] of followed) shares[passage] = { passage, score: (shares[passage].score + weight) / (1 + weight), way: ["through the reply"] };
  // Regions were found for each statement, so those of different statements may overlap.
  const overlap = (a, b) => a && b && a[0] === b[0] && sharedArea(a[1], b[1]) > 1e-6, best = [];
  for (const each of shares.sort((a, b) => b.score - a.score)) {
    if (best.length < MOST_SOURCES && !best.some(({ passage }) => overlap(regionOf(passage), regionOf(each.passage)))) best.push(each);
  }
  const isClear = best[0]?.score >= (best[0] && regionOf(best[0].passage) ? CLEAR_SHARE_OF_A_REGION : CLEAR_SHARE);
  const sources = statement ? statement.sources : best.filter(({ score }) => isClear && score >= best[0].score / 10);
  for (const { passage, score, effect, way } of sources) {
    const [from, to, where] = passages[passage], button = add(add(byId("sources"), "li"), "button");
    add(button, "b", (statement || isExact(sheet()) ? "" : "\u2265 ") + weightText(score, true));
    const words = add(button, "span");
    const passageText = add(words, "bdi", regionOf(passage) ? regionText(regionOf(passage)[1]) : keys.axis.tokens.slice(from, to).join("").trim());
    passageText.dir = directionOf(passageText.textContent) ?? "ltr";
    add(words, "small", [where, effect == null ? "" : `hiding it costs ${effect.toFixed(1)} nats`].filter(Boolean).map((each) => ` \u00b7 ${each}`).join(""));
    for (const step of way ?? []) add(words, "small", step).className = "step";
    button.onclick = () => (pictures.reveal(passage, true) ? from < to && keys.reveal(from) : keys.bringIntoView(from));
  }
  const remark = (statement && statement.remark) || (sources.length ? "" : "no clear source");
  byId("remark").textContent = remark && `${remark[0].toUpperCase()}${remark.slice(1)}.`;
  if (!statement?.idle) keys.mark("source", sources.map(({ passage }) => passages[passage]));
  if (!statement?.idle) pictures.mark(sources.map(({ passage }) => passage));
  pictures.isWanted = false;
  if (sources.length && !regionOf(sources[0].passage)) keys.reveal(passages[sources[0].passage][0]);
}

function regionText([left, top, right, bottom]) {
  const third = (middle, names) => names[Math.min(2, Math.floor(3 * middle))];
  const words = [third((top + bottom) / 2, ["top", "", "bottom"]), third((left + right) / 2, ["left", "", "right"])].filter(Boolean);
  return `A region at the ${words.join(" ") || "centre"}`;
}

function drawMinimap() {
  const minimap = byId("minimap"), { element, lit, weights, scale, axis } = text.panes[1];
  if ((minimap.hidden = element.scrollHeight <= element.clientHeight)) return;
  const width = (minimap.width = minimap.clientWidth), height = (minimap.height = minimap.clientHeight);
  const pen = minimap.getContext("2d"), style = getComputedStyle(minimap), bands = new Float32Array(Math.ceil(height / 3));
  pen.fillStyle = style.color;
  for (const { index } of lit ?? []) bands[Math.floor((index / axis.length) * bands.length)] += Math.abs(weights[index]);
  bands.forEach((weight, band) => weight && pen.fillRect(0, 3 * band, width * scale.strength(weight), 3));
  pen.strokeStyle = style.caretColor;
  pen.strokeRect(1, (height * element.scrollTop) / element.scrollHeight, width - 2, Math.max(2, (height * element.clientHeight) / element.scrollHeight));
}

function startText() {
  byId("minimap").onpointerdown = byId("minimap").onpointermove = ({ target, offsetY, buttons }) => {
    const pane = text.panes[1];
    if (buttons) pane.reveal(clamp(Math.floor((offsetY / target.clientHeight) * pane.axis.length), 0, pane.axis.length - 1));
  };
  byId("direction").onchange = ({ target }) => update({ direction: target.value, anchor: state.cursor });
  byId("copy").onclick = () => {
    // The clipboard's own interface is refused in a notebook's frame.
    const fill = (event) => (event.preventDefault(), event.clipboardData.setData("text/plain", byId("queries").textContent.trim()));
    document.addEventListener("copy", fill, { once: true });
    document.execCommand("copy");
  };
  byId("sources-part").hidden = byId("copy").hidden = !data.trace;
  if (data.trace) {
    byId("queries-title").textContent = "Answer";
    for (const notice of data.trace.notices ?? []) add(byId("notices"), "li", notice);
    byId("thinking").hidden = !(byId("thinking").lastChild.textContent = data.trace.thinking ?? "");
    for (const each of data.trace.statements.length > 1 ? data.trace.statements : []) {
      each.button = add(byId("statements"), "button", each.label);
      each.button.dir = "auto";
      each.button.disabled = each.last <= each.first;
      each.button.onclick = () => ((pictures.isWanted = true), update({ direction: "from", anchor: each.first, cursor: each.last - 1 }));
    }
    const further = data.trace.statements.slice(STATEMENTS_SHOWN);
    for (const { button } of further) button.hidden = true;
    if (further.length) {
      add(byId("statements"), "button", `Show ${count(further.length)} more`).onclick = ({ target }) => {
        for (const { button } of further) button.hidden = false;
        target.remove();
        further[0].button.focus();
      };
    }
  }
  views.push(() => text.render());
  workers.push(() => {
    const { block } = text;
    return block?.progress < 1 && (() => block.advance().then(() => block === text.block && text.show(block)));
  });
}
