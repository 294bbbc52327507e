// The heads: a small picture of each, sorted by a figure, and the choice of one.
const FIGURES = { entropy: "entropy", sink: "sink mass", previous: "previous token", induction: "induction" };

function figureText({ figures, shares }, name) {
  if (name === "entropy") return `${figures[name].toFixed(2)} nats`;
  return shares ? `${(100 * figures[name]).toFixed(1)}%` : weightText(figures[name], false);
}

// A name in a list, where the name alone may be missing or the same as another's.
function choiceNames() {
  const names = item().sheets.map(nameOf), isDistinct = names.every(Boolean) && new Set(names).size === names.length;
  return names.map((name, number) => (isDistinct ? name : `${shortName(item().sheets[number])} ${name}`.trim()));
}

const heads = {
  buttons: [],
  sorted: [],
  awaitsBest: false, // an order was chosen before every head's figures had come

  build() {
    this.builtFor = state.item;
    const names = choiceNames();
    byId("head").replaceChildren(...names.map((name, number) => new Option(name, number)));
    byId("head").parentNode.hidden = names.length === 1 && !nameOf(sheet());
    this.buttons = item().sheets.map((own, number) => {
      const button = document.createElement("button");
      add(button, "canvas");
      add(button, "span");
      button.ariaLabel = button.title = names[number];
      button.className = isExact(own) && !item().sheets.every(isExact) ? "exact" : "";
      button.onclick = button.onfocus = () => state.sheet !== number && showSheet(number);
      return button;
    });
    this.arrangement = null;
  },

  arrange() {
    const { sheets } = item(), dark = isDark(), figure = (number) => sheets[number].figures?.[state.order];
    const rank = (number) => (figure(number) == null ? 1e9 : state.order === "entropy" ? figure(number) : -figure(number));
    const sorted = [...sheets.keys()].sort((a, b) => rank(a) - rank(b));
    if (`${sorted}` !== `${this.sorted}` || !this.buttons[0].isConnected) byId("grid").replaceChildren(...sorted.map((number) => this.buttons[number]));
    this.sorted = sorted;
    sheets.forEach((own, number) => {
      const [canvas, caption] = this.buttons[number].children, block = pooledBlock(own);
      caption.textContent = shortName(own) + (figure(number) == null ? "" : `\n${figureText(own, state.order)}`);
      if (!block || canvas.dark === dark) return;
      Object.assign(canvas, { dark, width: block.bins.keys, height: block.bins.rows });
      const scale = new Scale({ isSigned: hasNegative(block.sums), limit: own.shares ? 1 : largestOf(block.sums), power: 0.4 });
      canvas.getContext("2d").putImageData(scale.image(block.sums, canvas.width), 0, 0);
    });
    for (const option of [...byId("order").options].slice(1)) option.disabled = sheets.every((own) => own.figures && own.figures[option.value] == null);
  },

  render() {
    if (this.builtFor !== state.item) this.build();
    const own = sheet(), arrangement = `${[state.order, isDark()]}`;
    if (arrangement !== this.arrangement) (this.arrangement = arrangement), this.arrange();
    for (const button of new Set([this.pressed, ...(this.pressed?.isConnected ? [] : this.buttons)])) if (button) [button.ariaPressed, button.tabIndex] = [false, -1];
    this.pressed = Object.assign(this.buttons[state.sheet], { ariaPressed: true, tabIndex: 0 });
    [byId("item").value, byId("head").value, byId("order").value] = [state.item, state.sheet, state.order];
    const known = Object.keys(FIGURES).filter((name) => own.figures?.[name] != null);
    byId("head-figures").textContent = known.map((name) => `${FIGURES[name]} ${figureText(own, name)}`).join(" \u00b7 ");
    byId("precision").textContent = isExact(own) ? "exact" : own.detail ? `the ${own.detail.width} largest of each row` : "pooled only";
    const read = item().sheets.filter((each) => each.figures).length, all = item().sheets.length;
    const sorting = this.awaitsBest ? " The first in this order opens when all are in." : "";
    byId("loading").textContent = read < all ? `Still reading the heads: ${count(read)} of ${count(all)} so far.${sorting}` : "";
    byId("precision").classList.toggle("exact", isExact(own));
  },
};

function showSheet(number) {
  const hasSameAxes = `${item().sheets[number].axes}` === `${sheet().axes}`;
  heads.awaitsBest = false;
  update({ sheet: number, ...(hasSameAxes ? {} : { cell: null, view: null }) });
}

// Opens the first head of the present order, as soon as it is known which that is.
function showBest() {
  heads.awaitsBest = state.order !== "position" && item().sheets.some((own) => !own.figures);
  if (heads.awaitsBest) update({});
  else showSheet(heads.sorted[0]);
}

// A live page asks for each layer's summaries in turn, that of the present head first.
function summaryWork(sheets) {
  const own = data.live && sheets.find((each) => !each.figures), number = state.item;
  return own && (async () => {
    const summaries = JSON.parse(new TextDecoder().decode(await ask({ item: number, layer: own.layer })));
    for (const each of data.items[number].sheets) if (each.layer === own.layer) Object.assign(each, summaries[each.head]);
    heads.arrangement = null;
    update({});
    if (heads.awaitsBest) showBest();
  });
}

function startHeads() {
  const step = (by) => showSheet(heads.sorted[clamp(heads.sorted.indexOf(state.sheet) + by, 0, heads.sorted.length - 1)]);
  byId("item").append(...data.items.map((own, number) => new Option(own.name, number)));
  byId("item-choice").hidden = data.items.length === 1;
  byId("item").onchange = ({ target }) => {
    state.item = +target.value;
    update({ ...firstSelection(), view: null, cell: null });
  };
  byId("head").onchange = ({ target }) => showSheet(+target.value);
  byId("head-before").onclick = () => step(-1);
  byId("head-after").onclick = () => step(1);
  byId("order").onchange = ({ target }) => {
    update({ order: target.value });
    showBest();
    byId("grid").scrollTo(0, 0);
  };
  byId("grid").onkeydown = (event) => {
    const columns = getComputedStyle(byId("grid")).gridTemplateColumns.split(" ").length;
    const by = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns, Home: -1e9, End: 1e9 }[event.key];
    if (by) event.preventDefault(), step(by), heads.pressed.focus();
  };
  views.push(() => heads.render());
}
