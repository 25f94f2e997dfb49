// Joins the views, and holds what is chosen.

const MEASURES = {
  entropy: (value) => `entropy ${scoreText(value)} nats`,
  distance: (value, map) => `mean distance ${value.toFixed(1)} ${map.keys.picture ? "patches" : "tokens"}`,
};

let maps, means, chosen, unpacked;
let state = {};

// The query that images are seen from is one of the chosen head's. Heads with other queries show their first.
const queryOf = (map) => (map.queries === chosen.queries ? Number(state.query) : 0);

const address = new Address(follow);
const grid = new Grid((map) => go({ head: map.name, query: String(queryOf(map)) }));
const lines = new Lines();
const overlay = new Overlay((query) => go({ query: String(query) }));
const heatMap = new HeatMap(
  (query) => {
    if (unpacked.keys.picture) overlay.show(unpacked, query ?? queryOf(unpacked));
    else lines.follow(query === null ? null : { side: 0, index: query });
  },
  (query) => unpacked.keys.picture && go({ query: String(query) }),
);

async function choose(map) {
  chosen = map;
  const ready = await unpack(map);
  if (map.keys.picture) await loadPicture(map.keys.picture);
  if (chosen !== map) return;
  unpacked = ready;
  tooltip.hide();
  describe(map);
  drawDetail();
  if (heatMap.pinned) heatMap.point(heatMap.pinned);
}

function describe(map) {
  $("name").textContent = map.members
    ? `Layer ${layerName(map)}: mean of ${map.members.length} heads`
    : `Head ${map.name}`;
  $("predicts").hidden = !map.queries.predicts;
  const measures = Object.entries(map.measures).filter(([, value]) => value !== null);
  $("measures").textContent = measures.length
    ? `on this input: ${measures.map(([name, value]) => MEASURES[name](value, map)).join(", ")}`
    : "";
  const where = data.roles[map.name] ? " over many inputs" : " on this input";
  const statements = map.held.map((name) => {
    const { score, chance } = map.roles[name];
    const figures = ` Scores ${scoreText(score)}${where}, against ${scoreText(chance)} by chance.`;
    return element(
      "li",
      "",
      roleElement("span", name),
      ` ${data.meanings[name]}.`,
      element("span", "figures", figures),
    );
  });
  const measured = Object.keys(map.roles).length > 0;
  if (measured && !statements.length)
    statements.push(element("li", "figures", `No role clearly beats chance${where}.`));
  if (map.score !== undefined) statements.unshift(element("li", "", `${data.scores.label}: ${valueText(map.score)}`));
  if (map.hasWholeCache && !map.members) statements.push(element("li", "", "Keeps its whole cache."));
  $("roles").replaceChildren(...statements);
}

function drawDetail() {
  if (!unpacked) return;
  const overImage = Boolean(unpacked.keys.picture);
  $("overlay-panel").hidden = !overImage;
  $("lines-panel").hidden = overImage;
  // The heat map goes first, since the room that its labels need decides what is left for the other view.
  heatMap.show(unpacked, queryOf(unpacked));
  (overImage ? overlay : lines).show(unpacked, queryOf(unpacked));
}

function go(change) {
  const changed = Object.keys(change).filter((name) => state[name] !== change[name]);
  if (!changed.length) return;
  show({ ...state, ...change });
  $("notice").hidden = true;
  if (change.sort === "layer") grid.reveal();
  address.write(state, changed[0]);
}

// Show what a link asks for, and say what it names that this page lacks.
function follow(wanted) {
  show(wanted);
  const lacking = ["head", "sample", "query"].filter((name) => name in wanted && wanted[name] !== state[name]);
  const notes = lacking.map((name) => {
    const isRemoved = name === "head" && data.removed.some((head) => head.name === wanted.head);
    const fault = isRemoved
      ? `Head ${wanted.head} was removed`
      : `This page has no ${name} ${wanted[name].slice(0, 40)}`;
    return `${fault}, so ${name} ${state[name]} is shown.`;
  });
  Object.assign($("notice"), { textContent: notes.join(" "), hidden: !notes.length });
  grid.reveal();
}

// Whatever `wanted` lacks or gets wrong is as when the page first opens.
function show(wanted) {
  const offered = (name) => ([...$(name).options].find(({ value }) => value === wanted[name]) ?? $(name)[0]).value;
  const [before, sample, sort] = [state, offered("sample"), offered("sort")];
  [$("sample").value, $("sort").value] = [sample, sort];
  const isRearranged = sample !== before.sample || sort !== before.sort;
  if (sample !== before.sample) showSample(sample);
  if (isRearranged) grid.arrange(sort);
  if (sort !== before.sort) $("overview").scrollTo(0, 0);
  for (const chip of $("legend").children) chip.setAttribute("aria-pressed", chip.value === sort);
  const strongest = maps.reduce((best, map) => (Math.abs(map.score ?? 0) > Math.abs(best.score ?? 0) ? map : best));
  const map = [...maps, ...means].find(({ name }) => name === wanted.head) ?? strongest;
  const hasQuery = map.keys.picture && /^\d+$/.test(wanted.query) && wanted.query < map.rows;
  state = { head: map.name, sample, sort, query: hasQuery ? wanted.query : "0" };
  const isNewQuery = state.query !== before.query;
  const drawn = map === chosen ? isNewQuery && drawDetail() : choose(map);
  grid.mark(map);
  if (isRearranged || isNewQuery) grid.paint(queryOf, drawn);
}

function showSample(number) {
  maps = data.samples[number];
  means = layerMeans(maps);
  $("prediction").hidden = !data.predictions[number];
  $("prediction").replaceChildren(element("b", "", "Prediction "), element("bdi", "", data.predictions[number] ?? ""));
  const sequences = new Set(maps.flatMap((map) => [map.keys, map.queries]).filter((axis) => !axis.predicts));
  const lengths = [...sequences].map((axis) => axis.tokens.length.toLocaleString("en"));
  $("summary").textContent = [
    maps.length === 1 ? "1 head" : `${maps.length} heads`,
    ...(data.removed.length ? [`${data.removed.length} removed`] : []),
    ...(data.wholeCache.length ? [`${maps.filter((map) => map.hasWholeCache).length} with a whole cache (a dot)`] : []),
    `${lengths.join(" and ")} tokens`,
    ...data.notes,
  ].join(" · ");
  $("overview").classList.toggle("few", new Set([...maps, ...data.removed].map(({ head }) => head)).size <= 4);

  const chips = Object.keys(data.meanings).flatMap((name) => {
    const holders = maps.filter((map) => map.held.includes(name)).length;
    const chip = Object.assign(roleElement("button", name), { value: `role:${name}`, title: data.meanings[name] });
    chip.append(element("span", "", holders));
    chip.onclick = () => go({ sort: state.sort === chip.value ? "layer" : chip.value });
    return holders ? [chip] : [];
  });
  $("legend").replaceChildren(...chips);

  grid.show(maps, means);
}

function showScoreScale({ label, reach, signed }) {
  const ramp = Object.assign(element("canvas"), { width: 64, height: 1 });
  const [pen, low] = [ramp.getContext("2d"), signed ? -reach : 0];
  for (let at = 0; at < 64; at++) {
    pen.fillStyle = scoreColours(low + ((reach - low) * at) / 63).backgroundColor;
    pen.fillRect(at, 0, 1, 1);
  }
  const ends = [low, reach].map((end) => element("span", "", valueText(end)));
  $("score-scale").replaceChildren(element("b", "", label), ends[0], ramp, ends[1]);
  $("score-scale").hidden = false;
  $("sort").append(
    new Option(`${label}, highest first`, "score"),
    new Option(`${label}, lowest first`, "score:lowest"),
  );
  if (signed) $("sort").append(new Option(`${label}, either sign`, "score:size"));
}

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  theme.read();
  drawDetail();
  if (unpacked) grid.paint(queryOf);
}

const roleNames = Object.keys(data.meanings);
const measureNames = Object.keys(MEASURES).filter((name) => data.samples[0].some((map) => name in map.measures));
$("sort").append(new Option("layer", "layer"));
if (data.scores) showScoreScale(data.scores);
$("sort").append(
  ...(roleNames.length ? [new Option("role", "role")] : []),
  ...roleNames.map((name) => new Option(`${name} score`, `role:${name}`)),
  ...measureNames.map((name) => new Option(name, `measure:${name}`)),
);
$("sort").onchange = () => go({ sort: $("sort").value });

data.samples.forEach(([{ keys }], number) => {
  $("sample").append(new Option(keys.picture ? number : `${number}: ${keys.labels.slice(0, 8).join(" ")}`, number));
});
$("sample-choice").hidden = data.samples.length === 1;
$("sample").onchange = () => go({ sample: $("sample").value });
$("save").onclick = () => unpacked && saveSnapshot(unpacked, queryOf(unpacked));

const darkness = matchMedia("(prefers-color-scheme: dark)");
darkness.onchange = () => setTheme(darkness.matches);
$("theme").onclick = () => setTheme(document.documentElement.dataset.theme !== "dark");
setTheme(darkness.matches);

const resizes = new ResizeObserver(drawDetail);
for (const stage of document.querySelectorAll(".stage")) resizes.observe(stage);
addEventListener("scroll", ({ target }) => target === $("columns") || tooltip.hide(), true);
follow(address.read());
