// A profile's page: every head, coloured by one score, and the examples of the one that is chosen.
const MEANINGS = {
  entropy: "How widely a token's attention is spread.",
  sink_mass: "The share that goes to the sink.",
  first_token_mass: "The share on the text's first token.",
  mean_distance: "How far a token looks, on average.",
  previous_token: "The share on the token just before.",
  induction: "The share on what followed the last two tokens, where they last occurred together.",
};
const spoken = (score) => score.replaceAll("_", " ");
const addressOf = ({ layer, head }) => `${layer}.${head}`;
const shareText = (value) => `${(100 * value).toFixed(1)}%`;

function scoreText(score, value) {
  if (value === null) return "not measured";
  return { entropy: `${value.toFixed(2)} nats`, mean_distance: `${value.toFixed(1)} tokens` }[score] ?? shareText(value);
}

const bestFor = (score) => data.heads.reduce((best, each) => ((each.scores[score] ?? -1) > (best.scores[score] ?? -1) ? each : best));

function addExcerpt(parent, [position, before, token, after], kind) {
  const line = Object.assign(add(parent, "p"), { className: "excerpt", dir: directionOf(before + token + after) ?? "ltr" });
  // An accent or a vowel sign has no width, so the mark takes in all of its letter.
  const whole = before + token + after, letters = new Intl.Segmenter().segment(whole), last = letters.containing(before.length + token.length - 1);
  const [start, end] = token ? [letters.containing(before.length).index, last.index + last.segment.length] : [before.length, before.length];
  line.append(whole.slice(0, start));
  Object.assign(add(line, "mark", whole.slice(start, end).replaceAll("\n", "\u21b5")), { className: kind, title: `Token ${count(position)}` });
  line.append(whole.slice(end));
}

function show(score, chosen) {
  const values = data.heads.map((each) => each.scores[score]).filter((each) => each !== null), most = Math.max(...values);
  const isShare = !["entropy", "mean_distance"].includes(score);
  for (const own of data.heads) {
    // Set against at least a hundredth, so that the rounding errors of a model with no sinks do not show.
    own.button.style.setProperty("--strength", `${(100 * (own.scores[score] ?? 0)) / Math.max(most, 0.01)}%`);
    own.button.title = own.button.ariaLabel = `Layer ${own.layer}, head ${own.head}: ${scoreText(score, own.scores[score])}`;
    own.button.textContent = own.scores[score] === null ? "" : isShare ? Math.round(100 * own.scores[score]) : +own.scores[score].toPrecision(2);
    own.button.ariaPressed = own === chosen;
  }
  byId("score").value = score;
  byId("meaning").textContent = MEANINGS[score];
  const unit = { entropy: "nats", mean_distance: "tokens" }[score] ?? "percent";
  byId("range").textContent = values.length ? `Each head's mean over ${score === "induction" ? "the tokens that end a repeated pair" : "the tokens"}, in ${unit}.` : "No pair of tokens repeats in these texts.";
  byId("name").textContent = `Layer ${chosen.layer}, head ${chosen.head}`;
  byId("figures").textContent = Object.entries(chosen.scores).map(([name, value]) => `${spoken(name)} ${scoreText(name, value)}`).join(" \u00b7 ");
  byId("examples").replaceChildren();
  for (const [row, value, query, key, weight] of chosen.examples[score] ?? []) {
    const entry = add(byId("examples"), "li"), excerpts = [query, key].map((number) => data.excerpts[number]);
    const heading = add(entry, "p");
    add(heading, "b", scoreText(score, value));
    add(heading, "span", ` at token ${count(excerpts[0][0])} of text ${count(row)}`).className = "quiet";
    addExcerpt(entry, excerpts[0], "query");
    add(entry, "p", `gives ${shareText(weight)} to token ${count(excerpts[1][0])}:`).className = "quiet";
    addExcerpt(entry, excerpts[1], "key");
  }
  const hasNone = data.heads.every((each) => !Object.keys(each.examples).length);
  const why = hasNone ? "No examples were kept. Profile again with examples=5." : `No token after a text's first two scores above zero for ${spoken(score)} here.`;
  byId("remark").textContent = byId("examples").childElementCount ? "" : why;
  byId("score").onchange = ({ target }) => choose(target.value, chosen);
}

function choose(score, head) {
  show(score, head);
  if (window === top) history.replaceState(null, "", `#score=${score}&head=${addressOf(head)}`);
}

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const score = Object.hasOwn(MEANINGS, given.get("score")) ? given.get("score") : "induction";
  show(score, data.heads.find((each) => addressOf(each) === given.get("head")) ?? bestFor(score));
}

const columns = add(byId("table"), "tr"), rows = new Map();
add(columns, "td");
for (let head = 0; head <= Math.max(...data.heads.map((each) => each.head)); head++) add(columns, "th", head).scope = "col";
for (const own of data.heads) {
  if (!rows.has(own.layer)) add(rows.set(own.layer, add(byId("table"), "tr")).get(own.layer), "th", own.layer).scope = "row";
  own.button = add(add(rows.get(own.layer), "td"), "button");
  own.button.onclick = () => {
    choose(byId("score").value, own);
    if (byId("chosen").getBoundingClientRect().top > innerHeight - 200) byId("chosen").scrollIntoView();
  };
}
byId("subtitle").textContent = data.subtitle;
byId("score").append(...Object.keys(MEANINGS).map((score) => new Option(spoken(score), score)));
byId("theme").onclick = () => (document.documentElement.dataset.theme = isDark() ? "light" : "dark");
addEventListener("hashchange", readAddress);
readAddress();
document.body.ariaBusy = false;
