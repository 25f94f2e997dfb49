// Joins the views, and holds what is chosen.

const MEASURES = {
  entropy: (value) => `entropy ${scoreText(value)} nats`,
  distance: (value, map) => `mean distance ${value.toFixed(1)} ${map.keys.picture ? "patches" : "tokens"}`,
};

let maps, chosen, unpacked;

const grid = new Grid(choose);
const lines = new Lines();
const overlay = new Overlay(() => grid.paint(overlay.query));
const heatMap = new HeatMap((query) => {
  if (unpacked.keys.picture) overlay.draw(query ?? overlay.query);
  else lines.follow(query === null ? null : { side: 0, index: query });
});

async function choose(map) {
  chosen = map;
  grid.mark(map);
  const ready = await unpack(map);
  if (map.keys.picture) await loadPicture(map.keys.picture);
  if (chosen !== map) return;
  unpacked = ready;
  tooltip.hide();
  describe(map);
  drawDetail();
}

function describe(map) {
  $("name").textContent = `Head ${map.name}`;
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
  $("roles").replaceChildren(...statements);
}

function drawDetail() {
  if (!unpacked) return;
  const overImage = Boolean(unpacked.keys.picture);
  $("overlay-panel").hidden = !overImage;
  $("lines-panel").hidden = overImage;
  (overImage ? overlay : lines).show(unpacked);
  heatMap.show(unpacked);
}

function sortBy(order) {
  $("sort").value = order;
  for (const chip of $("legend").children) chip.setAttribute("aria-pressed", chip.value === order);
  grid.arrange(order);
}

function showSample(number) {
  maps = data.samples[number];
  const lengths = [...new Set(maps.flatMap((map) => [map.keys, map.queries]))].map((axis) =>
    axis.tokens.length.toLocaleString("en"),
  );
  $("summary").textContent = [
    maps.length === 1 ? "1 head" : `${maps.length} heads`,
    `${lengths.join(" and ")} tokens`,
    ...data.notes,
  ].join(" · ");
  $("overview").classList.toggle("few", new Set(maps.map((map) => map.head)).size <= 4);

  const chips = Object.keys(data.meanings).flatMap((name) => {
    const holders = maps.filter((map) => map.held.includes(name)).length;
    const chip = Object.assign(roleElement("button", name), { value: `role:${name}`, title: data.meanings[name] });
    chip.append(element("span", "", holders));
    chip.onclick = () => sortBy($("sort").value === chip.value ? "layer" : chip.value);
    return holders ? [chip] : [];
  });
  $("legend").replaceChildren(...chips);

  grid.show(maps);
  sortBy($("sort").value);
  choose(maps.find((map) => map.name === chosen?.name) ?? maps[0]).then(() => grid.paint(overlay.query));
}

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  theme.read();
  drawDetail();
  if (unpacked) grid.paint(overlay.query);
}

const roleNames = Object.keys(data.meanings);
const measureNames = Object.keys(MEASURES).filter((name) => data.samples[0].some((map) => name in map.measures));
$("sort").append(
  new Option("layer", "layer"),
  ...(roleNames.length ? [new Option("role", "role")] : []),
  ...roleNames.map((name) => new Option(`${name} score`, `role:${name}`)),
  ...measureNames.map((name) => new Option(name, `measure:${name}`)),
);
$("sort").onchange = () => sortBy($("sort").value);

data.samples.forEach(([{ keys }], number) => {
  $("sample").append(new Option(keys.picture ? number : `${number}: ${keys.labels.slice(0, 8).join(" ")}`, number));
});
$("sample-choice").hidden = data.samples.length === 1;
$("sample").onchange = () => showSample($("sample").value);

const darkness = matchMedia("(prefers-color-scheme: dark)");
darkness.onchange = () => setTheme(darkness.matches);
$("theme").onclick = () => setTheme(document.documentElement.dataset.theme !== "dark");
setTheme(darkness.matches);

new ResizeObserver(drawDetail).observe($("panels"));
showSample(0);
