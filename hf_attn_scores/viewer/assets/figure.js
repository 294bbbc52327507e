// Saves what is in sight as an SVG for a paper: on white, with its text as text.
const writable = (words) => words.replace(/[\0-\x1f\ufffe\uffff]/g, " ").toWellFormed(); // XML has no way to write them

function addShape(parent, tag, attributes, words = "") {
  const shape = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.textContent = writable(words);
  return shape;
}

// `draw` fills the figure. Under it go the scale, from `left` on, and the head's name and the `captions`.
function saveFigure(name, [width, height, left], scale, colours, captions, draw) {
  const lines = [nameOf(sheet()), ...captions].filter(Boolean);
  const size = { width: width + 16, height: height + 48 + 16 * lines.length }, box = { viewBox: `-8 -8 ${size.width} ${size.height}` };
  const svg = addShape(new DocumentFragment(), "svg", { ...size, ...box, "font-family": "Helvetica, Arial, sans-serif", "font-size": 11 });
  addShape(svg, "rect", { x: -8, y: -8, ...size, fill: "#fff" });
  draw(svg);
  const ramp = addShape(svg, "linearGradient", { id: "ramp" }), length = width - left;
  colours.forEach((colour, number) => addShape(ramp, "stop", { offset: number / (colours.length - 1), "stop-color": colour }));
  addShape(svg, "rect", { x: left, y: height + 10, width: length, height: 8, fill: "url(#ramp)", stroke: "#888", "stroke-width": 0.5 });
  scale.ticks().forEach((tick, number) => {
    const anchor = number === 0 ? "start" : number === 4 ? "end" : "middle";
    addShape(svg, "text", { x: left + (length * number) / 4, y: height + 31, "text-anchor": anchor }, tick);
  });
  lines.forEach((line, n) => addShape(svg, "text", { x: left + length / 2, y: height + 49 + 16 * n, "text-anchor": "middle" }, line));
  const url = URL.createObjectURL(new Blob([new XMLSerializer().serializeToString(svg)], { type: "image/svg+xml" }));
  Object.assign(document.createElement("a"), { href: url, download: `${[name, nameOf(sheet()).toLowerCase().replace(/\W+/g, "-")].filter(Boolean).join("-")}.svg` }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60000);
}

// An element's text, with each token kept from turning the words around it.
const isolated = (element) => [...element.childNodes].map((each) => (each.localName === "bdi" ? `\u2068${each.textContent}\u2069` : each.textContent)).join("");

async function saveMatrix() {
  while (matrix.wanted.some((tile) => tile.progress < 1) && isWorking) await new Promise((resolve) => setTimeout(resolve, 100));
  const { clientWidth: width, clientHeight: height } = byId("plot"), shape = matrix.geometry, scale = matrix.scale(false);
  const { margins: [top, left], sizes } = shape, canvas = Object.assign(document.createElement("canvas"), { width: 3 * width, height: 3 * height });
  canvas.getContext("2d").scale(3, 3);
  matrix.paint(canvas.getContext("2d"), shape, scale);
  const captions = [matrix.inSight(shape), "value" in byId("cell").dataset && isolated(byId("cell"))];
  saveFigure("matrix", [width, height, left], scale, scale.stops.map((stop) => `rgb(${stop})`), captions, (svg) => {
    addShape(svg, "image", { width, height, href: canvas.toDataURL() });
    const inside = addShape(svg, "svg", { x: left, y: top, width: sizes[1], height: sizes[0], viewBox: `${left} ${top} ${sizes[1]} ${sizes[0]}` });
    for (const { thickness, ...box } of matrix.outlines(shape)) addShape(inside, "rect", { ...box, fill: "none", stroke: "#0b5cb8", "stroke-width": thickness });
    addShape(svg, "rect", { x: left, y: top, width: sizes[1], height: sizes[0], fill: "none", stroke: "#444" });
    ["keys \u2192", "queries \u2193"].forEach((title, line) => addShape(svg, "text", { x: left - 10, y: top - 30 + 16 * line, "text-anchor": "end" }, title));
    for (const [y, label] of labelsAlong(shape, 0)) addShape(svg, "text", { x: left - 5, y: y + 4, "text-anchor": "end" }, label);
    for (const [x, label] of labelsAlong(shape, 1)) addShape(svg, "text", { transform: `translate(${x + 4} ${top - 5}) rotate(-90)` }, label);
  });
}

// Where a token's text lies, with one part for each line that it is on.
function partsOf(span) {
  const range = new Range(), parts = [];
  let offset = 0;
  for (const { segment } of new Intl.Segmenter().segment(span.textContent)) {
    range.setStart(span.firstChild, offset);
    range.setEnd(span.firstChild, (offset += segment.length));
    const box = [...range.getClientRects()].at(-1), last = parts.at(-1);
    if (!box || /[\r\n]/.test(segment)) continue;
    if (last?.top !== box.top) parts.push({ words: segment, top: box.top, bottom: box.bottom, left: box.left, right: box.right });
    else Object.assign(last, { words: last.words + segment, left: Math.min(last.left, box.left), right: Math.max(last.right, box.right) });
  }
  return parts.map((part) => ({ ...part, span }));
}

// A line is one run of text, so that its letters join and take their order as on the screen.
function addLines(svg, block, parts, frame) {
  const lines = [], { fontFamily, fontSize } = getComputedStyle(block);
  for (const part of parts) {
    if (!lines.length || part.top >= lines.at(-1)[0].bottom - 2) lines.push([]);
    lines.at(-1).push(part);
  }
  for (const line of lines) {
    const [left, right] = [Math.min(...line.map((each) => each.left)), Math.max(...line.map((each) => each.right))];
    const { top, bottom } = line.find(({ span }) => !span.classList.contains("special")) ?? line[0];
    const place = { x: (left + right) / 2 - frame.left, y: top - frame.top + 0.8 * (bottom - top), "text-anchor": "middle", textLength: right - left };
    const style = { "font-family": fontFamily, "font-size": fontSize, direction: block.dir, lengthAdjust: "spacingAndGlyphs", style: "white-space: pre" };
    const shape = addShape(svg, "text", { ...place, ...style });
    shape.setAttributeNS("http://www.w3.org/XML/1998/namespace", "xml:space", "preserve");
    for (const { span, words } of line) {
      if (span.classList.contains("special")) addShape(shape, "tspan", { "font-family": "monospace", "font-size": 12, direction: "ltr", "unicode-bidi": "isolate" }, words);
      else shape.append(writable(words));
    }
    shape.normalize();
  }
}

function savePicture() {
  const { element, url, canvas, marks, name } = pictures.all[pictures.shown], { clientWidth: width, clientHeight: height } = element;
  saveFigure("picture", [width, height, 0], pictures.scale, pictures.colours(), [name, isolated(byId("selection")).replace(/:$/, " this")], (svg) => {
    for (const href of [url, canvas.toDataURL()]) addShape(svg, "image", { width, height, href, preserveAspectRatio: "none" });
    for (const { box: [left, top, right, bottom], rank } of marks) {
      const box = { x: left * width, y: top * height, width: (right - left) * width, height: (bottom - top) * height };
      addShape(svg, "rect", { ...box, fill: "none", stroke: "#0b5cb8", "stroke-width": rank ? 1 : 3 });
    }
  });
}

function saveText() {
  const { element, spans, shown, scale } = text.litPane, frame = element.getBoundingClientRect();
  if (!text.litPane.weights) return;
  const boxOf = ({ left, top, width, height }) => ({ x: left - frame.left, y: top - frame.top, width, height });
  const isInSight = ({ top, bottom }) => bottom > frame.top && top < frame.bottom;
  const isWhollyInSight = ({ top, bottom }) => top >= frame.top && bottom <= frame.bottom;
  const colours = [...(scale.isSigned ? ["#7fb8f5"] : []), "#fff", "#ffb000"];
  saveFigure("text", [element.clientWidth, frame.height, 0], scale, colours, [], (svg) => {
    const blocks = new Set([...element.children].filter((block) => isInSight(block.getBoundingClientRect())));
    const visible = spans.filter((each) => blocks.has(each.parentNode) && isInSight(each.getBoundingClientRect()));
    for (const span of visible) {
      const weight = shown[span.index], strength = scale.strength(weight);
      for (const box of [...span.getClientRects()].filter((each) => each.width && isWhollyInSight(each)).map(boxOf)) {
        addShape(svg, "rect", { ...box, fill: weight < 0 ? colours[0] : "#ffb000", "fill-opacity": strength });
        if (span.classList.contains("chosen")) addShape(svg, "rect", { ...box, y: box.y + box.height, height: 2.5, fill: "#0b5cb8" });
      }
    }
    for (const block of blocks) {
      addLines(svg, block, visible.filter((each) => each.parentNode === block).flatMap(partsOf).filter(isWhollyInSight), frame);
    }
  });
}
