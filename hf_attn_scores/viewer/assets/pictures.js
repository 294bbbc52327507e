// The pictures: the chosen tokens' weights as heat, and their sources as boxes. One picture is in sight at a time.
const SHADE = 0.3, TINT = 0.55, FINEST_HEAT = 640;
const areaOf = ([left, top, right, bottom]) => (right - left) * (bottom - top);
const sharedArea = (a, b) => Math.max(0, Math.min(a[2], b[2]) - Math.max(a[0], b[0])) * Math.max(0, Math.min(a[3], b[3]) - Math.max(a[1], b[1]));
const quartileOf = (values) => values.toSorted((a, b) => a - b)[values.length >> 2];

function place(element, [left, top, right, bottom]) {
  Object.assign(element.style, { left: `${100 * left}%`, top: `${100 * top}%`, width: `${100 * (right - left)}%`, height: `${100 * (bottom - top)}%` });
  return element;
}

class Picture {
  constructor(packed) {
    Object.assign(this, packed, { element: add(byId("frames"), "div"), marks: [] });
    const [width, height] = this.size;
    this.element.className = this.printed ? "frame printed" : "frame";
    this.name = this.name.replace(/^\[/, "Document [");
    this.element.style.setProperty("--shape", width / height);
    Object.assign(add(this.element, "img"), { src: this.url, alt: this.name || "The picture", draggable: false });
    this.canvas = add(this.element, "canvas");
    this.cell = [0, 1].map((axis) => quartileOf(this.boxes.map((box) => box[axis + 2] - box[axis])) || 1);
    [this.canvas.width, this.canvas.height] = this.cell.map((side) => clamp(Math.round(6 / side), 48, FINEST_HEAT));
  }

  // A thumbnail's token lies under those of the tiles.
  addPatch(number, text) {
    const patch = place(add(this.element, "span", text), this.boxes[number]);
    patch.style.zIndex = areaOf(this.boxes[number]) > 1.5 * this.cell[0] * this.cell[1] ? 1 : 2;
    return patch;
  }

  // The weight on each point, as that of a tile's token there. A larger token's weight is spread over all that it covers.
  heatOf(weights) {
    const { width, height } = this.canvas, heat = new Float32Array(width * height);
    this.keys.forEach((key, number) => {
      const box = this.boxes[number].map((edge, side) => edge * (side % 2 ? height : width));
      const weight = weights[key] * (this.printed ? 1 : Math.min(1, (this.cell[0] * this.cell[1]) / areaOf(this.boxes[number])));
      for (let y = Math.max(0, Math.floor(box[1])); weight && y < Math.min(height, box[3]); y++) {
        for (let x = Math.max(0, Math.floor(box[0])); x < Math.min(width, box[2]); x++) heat[y * width + x] += weight * sharedArea(box, [x, y, x + 1, y + 1]);
      }
    });
    return heat;
  }

  // What is not looked at is shaded, and what is, tinted. Print stays easy to read.
  paint(heat, scale) {
    const image = new ImageData(this.canvas.width, this.canvas.height);
    heat?.forEach((value, at) => {
      const strength = scale.strength(value), tint = TINT * strength, cover = tint + (this.printed ? 0 : SHADE * (1 - strength));
      const colour = value < 0 ? [43, 131, 246] : [255, 176, 0];
      image.data.set([...colour.map((part) => (part * tint) / (cover || 1)), 255 * cover], 4 * at);
    });
    this.canvas.getContext("2d").putImageData(image, 0, 0);
  }

  shareIn(box, weights) {
    return this.keys.reduce((sum, key, number) => sum + (weights[key] * sharedArea(box, this.boxes[number])) / areaOf(this.boxes[number]), 0);
  }
}

const pictures = {
  all: [],
  shown: 0,
  isWanted: false, // a click has asked to see the next source

  build() {
    byId("frames").replaceChildren();
    this.all = item().pictures.map((each) => new Picture(each));
    byId("pictures").hidden = !this.all.length;
    byId("picture").hidden = this.all.length < 2;
    byId("picture").replaceChildren(...this.all.map(({ name }, number) => new Option(name || `Picture ${number + 1}`)));
    byId("picture").onchange = ({ target }) => this.turnTo(target.selectedIndex);
    byId("pictures-title").textContent = (this.all.length === 1 && this.all[0].name) || "Picture";
    this.turnTo(0);
  },

  turnTo(number) {
    this.shown = byId("picture").selectedIndex = number;
    this.all.forEach(({ element }, own) => (element.hidden = own !== number));
  },

  // All are set against the best of them, so that a picture that is not looked at stays dark.
  light(weights, isShare) {
    const heats = this.all.map((picture) => weights && picture.heatOf(weights)), peaks = heats.map((heat) => largestOf(heat ?? []));
    const even = isShare ? 1 / item().axes[0].length : 0; // less than an even share never looks bright
    this.scale = weights && new Scale({ isShare, isSigned: heats.some(hasNegative), limit: Math.max(even, ...peaks), power: 0.5 });
    this.all.forEach((picture, number) => picture.paint(heats[number], this.scale));
    byId("picture-scale").hidden = byId("export-picture").hidden = !weights;
    if (!weights || !this.all.length) return;
    this.scale.showIn(byId("picture-scale"), this.colours());
    if (!data.trace) this.turnTo(peaks.indexOf(Math.max(...peaks)));
  },

  colours() {
    return [...(this.scale.isSigned ? ["#8abbfa"] : []), this.all[this.shown].printed ? "#fff" : "#b3b3b3", "#ffd473"];
  },

  // Outlines these passages, and turns to the first.
  mark(passages) {
    for (const picture of this.all) picture.marks.splice(0).forEach(({ element }) => element.remove());
    passages.forEach((passage, rank) => {
      const [number, box] = data.trace.marks?.[passage] ?? [];
      if (!box) return;
      const element = place(add(this.all[number].element, "div"), box);
      element.className = rank ? "mark" : "mark best";
      this.all[number].marks.push({ element, box, passage, rank });
    });
    if (passages.length) this.reveal(passages[0], this.isWanted);
  },

  // Says whether the passage is on a picture.
  reveal(passage, scrolls) {
    const [number] = data.trace.marks?.[passage] ?? [], mark = this.all[number]?.marks.find((each) => each.passage === passage);
    if (!mark) return false;
    this.turnTo(number);
    this.all[number].marks.forEach(({ element }) => element.classList.toggle("best", element === mark.element));
    const [own, frames] = [mark.element, byId("frames")].map((each) => each.getBoundingClientRect());
    if (own.top < frames.top || own.bottom > frames.bottom) byId("frames").scrollTop += own.top - frames.top - frames.height / 3;
    if (scrolls) mark.element.scrollIntoView({ block: "nearest" });
    return true;
  },
};

// Beside the text on a wide screen. On a narrow one they come straight after the answer, which chooses what they show.
function startPictures() {
  const narrow = matchMedia("(max-width: 760px)");
  (narrow.onchange = () => (narrow.matches ? byId("queries-part").after(byId("pictures")) : byId("side").prepend(byId("pictures"))))();
}
