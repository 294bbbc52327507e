// Starts the views, and keeps the state in the address.
const WAY_TO_EXACT = data.trace
  ? "Trace with heads=[(layer, head)] for its weights."
  : "For its weights, choose it with to_html(heads=...) or view --heads, or explore live.";

function writeAddress() {
  const parts = {
    item: state.item || null,
    head: addressOf(sheet()),
    [state.direction]: state.anchor === state.cursor ? state.cursor : `${state.anchor},${state.cursor}`,
    view: state.view?.map((each) => +each.toFixed(2)),
    cell: state.cell,
    order: state.order === "position" ? null : state.order,
    colours: state.colours === "view" ? null : state.colours,
  };
  const named = Object.entries(parts).filter(([, value]) => value != null);
  history.replaceState(null, "", `#${named.map(([name, value]) => `${name}=${value}`).join("&")}`);
}

// Whatever does not fit this page is left as it would be with no address.
function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const numbers = (name) => given.get(name)?.split(",").map(Number).filter(Number.isFinite) ?? [];
  const within = (value, length) => clamp(Math.floor(value), 0, length - 1);
  state.item = within(numbers("item")[0] ?? 0, data.items.length);
  const found = item().sheets.findIndex((own) => addressOf(own) === given.get("head"));
  Object.assign(state, firstSelection(), { sheet: found < 0 ? data.first : found });
  ["from", "to"].forEach((direction, a) => {
    const [anchor, cursor = anchor] = numbers(direction).map((each) => within(each, axesOf(item().sheets[0])[a].length));
    const reach = a ? MOST_KEYS_CHOSEN - 1 : Infinity;
    if (cursor !== undefined) Object.assign(state, { direction, anchor: clamp(anchor, cursor - reach, cursor + reach), cursor });
  });
  update({
    view: numbers("view").length === 3 ? numbers("view") : null,
    cell: numbers("cell").length === 2 ? numbers("cell").map((each, a) => within(each, axesOf(sheet())[a].length)) : null,
    order: Object.hasOwn(FIGURES, given.get("order")) ? given.get("order") : "position",
    colours: given.get("colours") === "all" ? "all" : "view",
  });
}

function showNotes() {
  const { sheets, padding, measured } = item(), exact = sheets.filter(isExact), rows = axesOf(sheets[0])[0].length;
  const some = exact.length > 12 ? `${exact.length} heads, whose names are in bold` : exact.map(shortName).join(", ") || "no head";
  byId("notes").textContent = [
    "Click, drag or use the arrow keys in the text, with Shift for a range.",
    data.trace && `The traced heads are ${data.trace.heads.map((head) => head.join(".")).join(", ")} (layer.head).`,
    exact.length === sheets.length ? "Every head is exact." : `Exact in this file: ${some}. The others are pooled. ${WAY_TO_EXACT}`,
    sheets.some((own) => own.label?.includes("[")) && "A number in brackets is a place in what was given, since the map has no record of that layer or head.",
    sheets.some((own) => !own.shares) && "Values that are not known to be shares of attention are shown as they are, with no entropy or sink mass.",
    item().pictures.some((each) => !each.printed) && "A picture's token is named by its row and column, among those of its size.",
    "A pooled cell is the mean, over its queries, of their total weight on its keys.",
    measured < rows && `The heads' figures are means over ${count(measured)} evenly spaced rows.`,
    padding && `${count(padding)} padding token${padding > 1 ? "s are" : " is"} left out.`,
  ].filter(Boolean).join(" ");
}

document.title = byId("title").textContent = data.title;
byId("subtitle").textContent = data.subtitle;
byId("theme").onclick = () => ((document.documentElement.dataset.theme = isDark() ? "light" : "dark"), update({}));
byId("export-matrix").onclick = saveMatrix;
byId("export-picture").onclick = savePicture;
byId("export-text").onclick = saveText;
matchMedia("(prefers-color-scheme: dark)").onchange = () => update({});

if (item().sheets.length && axesOf(item().sheets[0])[0].length) {
  startPictures();
  startText();
  startMatrix();
  startHeads();
  // After the text: a first picture of every tile, the present layer's figures, then sharpening and the other layers in turn.
  let turn = 0;
  const rest = [() => tileWork(1), () => summaryWork(item().sheets)];
  workers.push(() => tileWork(1e-12), () => summaryWork(heads.awaitsBest ? item().sheets : [sheet()]), () => rest[++turn % 2]() || rest[(turn + 1) % 2]());
  views.push(showNotes, work);
  readAddress();
  new ResizeObserver(() => update({})).observe(byId("plot"));
  if (window === top) { // a notebook's frame has no address of its own
    let timer; // browsers limit how often an address may change
    views.push(() => (clearTimeout(timer), (timer = setTimeout(writeAddress, 150))));
    addEventListener("hashchange", readAddress);
  }
} else {
  document.querySelector("nav").hidden = document.querySelector("main").hidden = true;
  byId("notes").textContent = "The answer is empty, so there is nothing to trace.";
}
