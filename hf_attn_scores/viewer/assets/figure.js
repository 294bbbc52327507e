// Saves what is in sight as an SVG for a paper: on white, with its text as text.
function addShape(parent, tag, attributes, words = "") {
  const shape = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.textContent = words.replace(/[\0-\x1f\ufffe\uffff]/g, " ").toWellFormed(); // XML has no way to write them
  return shape;
}

// `draw` fills the figure. Under it go the scale, from `left` on, and the head's name.
function saveFigure(name, [width, height, left], scale, colours, draw) {
  const size = { width: width + 16, height: height + 64 }, box = { viewBox: `-8 -8 ${size.width} ${size.height}` };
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
  addShape(svg, "text", { x: left + length / 2, y: height + 49, "text-anchor": "middle" }, nameOf(sheet()));
  const url = URL.createObjectURL(new Blob([new XMLSerializer().serializeToString(svg)], { type: "image/svg+xml" }));
  Object.assign(document.createElement("a"), { href: url, download: `${name}-${shortName(sheet())}.svg` }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60000);
}

async function saveMatrix() {
  while (matrix.wanted.some((tile) => tile.progress < 1) && isWorking) await new Promise((resolve) => setTimeout(resolve, 100));
  const { clientWidth: width, clientHeight: height } = byId("plot"), shape = matrix.geometry, scale = matrix.scale(false);
  const { margins: [top, left], sizes } = shape, canvas = Object.assign(document.createElement("canvas"), { width: 3 * width, height: 3 * height });
  canvas.getContext("2d").scale(3, 3);
  matrix.paint(canvas.getContext("2d"), shape, scale);
  saveFigure("matrix", [width, height, left], scale, scale.stops.map((stop) => `rgb(${stop})`), (svg) => {
    addShape(svg, "image", { width, height, href: canvas.toDataURL() });
    addShape(svg, "rect", { x: left, y: top, width: sizes[1], height: sizes[0], fill: "none", stroke: "#444" });
    ["keys \u2192", "queries \u2193"].forEach((title, line) => addShape(svg, "text", { x: left - 10, y: top - 30 + 16 * line, "text-anchor": "end" }, title));
    for (const [y, label] of labelsAlong(shape, 0)) addShape(svg, "text", { x: left - 5, y: y + 4, "text-anchor": "end" }, label);
    for (const [x, label] of labelsAlong(shape, 1)) addShape(svg, "text", { transform: `translate(${x + 4} ${top - 5}) rotate(-90)` }, label);
  });
}

function saveText() {
  const { element, spans, weights, scale, picture } = text.litPane, frame = element.getBoundingClientRect();
  if (!weights) return;
  const boxOf = ({ left, top, width, height }) => ({ x: left - frame.left, y: top - frame.top, width, height });
  const isInSight = ({ top, bottom }) => bottom > frame.top && top < frame.bottom;
  const colours = [...(scale.isShare ? [] : ["#7fb8f5"]), "#fff", "#ffb000"];
  saveFigure("text", [element.clientWidth, frame.height, 0], scale, colours, (svg) => {
    const patches = element.querySelector(".patches");
    if (picture) addShape(svg, "image", { ...boxOf(patches.getBoundingClientRect()), href: picture.url, preserveAspectRatio: "none" });
    const blocks = new Set([...element.children].filter((block) => isInSight(block.getBoundingClientRect())));
    for (const span of spans.filter((each) => blocks.has(each.parentNode))) {
      // A token's leading space may be left on the line above.
      const rectangle = [...span.getClientRects()].reduce((a, b) => (b.width > a.width ? b : a), span.getClientRects()[0]);
      if (!rectangle || rectangle.top < frame.top || rectangle.bottom > frame.bottom) continue;
      const box = boxOf(rectangle), weight = weights[span.index], strength = scale.strength(weight), isPatch = span.parentNode === patches;
      if (isPatch) addShape(svg, "rect", { ...box, "fill-opacity": 0.72 * (1 - strength), "shape-rendering": "crispEdges" });
      addShape(svg, "rect", { ...box, fill: weight < 0 ? colours[0] : "#ffb000", "fill-opacity": isPatch ? 0.3 * strength : strength });
      if (span.classList.contains("chosen")) addShape(svg, "rect", { ...box, y: box.y + box.height, height: 2.5, fill: "#0b5cb8" });
      const { fontFamily, fontSize } = getComputedStyle(span), place = { x: box.x + box.width / 2, y: box.y + 0.8 * box.height };
      const words = span.getClientRects().length > 1 ? span.textContent.trim() : span.textContent.replaceAll(" ", "\u00a0");
      if (!isPatch) addShape(svg, "text", { ...place, "text-anchor": "middle", "font-family": fontFamily, "font-size": fontSize }, words);
    }
  });
}
