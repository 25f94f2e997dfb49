// The grid of all heads, in layer order or ranked.

const THUMBNAIL_PIXELS = 64;
const SCROLLBAR_PIXELS = 12;
const SCORE_ORDERS = { score: (score) => score, "score:lowest": (score) => -score, "score:size": Math.abs };

class Grid {
  constructor(onChoose) {
    this.onChoose = onChoose;
    this.tiles = new Map();
    this.paintings = 0;
    $("grid").addEventListener("keydown", (event) => this.press(event));
  }

  show(maps, means) {
    this.means = new Map(means.map((mean) => [layerName(mean), mean]));
    this.tiles = new Map(maps.map((map) => [map, this.tile(map)]));
  }

  tile(map) {
    const label = map.held.length ? roleElement("div", map.held[0]) : element("div", "");
    const tile = element(
      "div",
      "head",
      element("canvas", map.keys.picture ? "smooth" : ""),
      element("div", "caption"),
      label,
    );
    const facts = [map.name, ...map.held];
    if (map.hasWholeCache) {
      facts.push("whole cache");
      tile.classList.add("whole-cache");
    }
    if (map.score !== undefined) {
      facts.push(`${data.scores.label} ${valueText(map.score)}`);
      tile.firstChild.after(element("div", "score", valueText(map.score)));
      Object.assign(tile.children[1].style, scoreColours(map.score));
    }
    Object.assign(tile, { tabIndex: -1, title: facts.join("  ") });
    tile.dataset.head = map.name;
    tile.setAttribute("role", "option");
    tile.setAttribute("aria-label", tile.title);
    for (const type of ["focus", "click"]) tile.addEventListener(type, () => this.onChoose(map));
    tile.addEventListener("keydown", ({ key, ctrlKey, metaKey }) => {
      if (key === "m" && !ctrlKey && !metaKey) this.onChoose(this.means.get(layerName(map)));
    });
    return tile;
  }

  // `order` is "layer", "role", "role:NAME", "measure:NAME", or one of SCORE_ORDERS.
  arrange(order) {
    const maps = [...this.tiles.keys()];
    const name = order.slice(order.indexOf(":") + 1);
    const section = (title, body) => (title ? [element("h3", "", title), body] : [body]);
    let sections;
    if (order === "layer") {
      const places = [...maps, ...data.removed];
      const stacks = [...new Set(places.map((place) => place.stack))];
      sections = stacks.map((stack) => section(stack, this.layers(places.filter((place) => place.stack === stack))));
    } else if (Object.hasOwn(SCORE_ORDERS, order)) {
      const key = (map) => (map.score === undefined ? undefined : SCORE_ORDERS[order](map.score));
      sections = [[this.ranked(maps, key, false, () => "")]];
    } else if (order === "role") {
      sections = [...Object.keys(data.meanings), null].map((role) => {
        const members = maps.filter((map) => (map.held[0] ?? null) === role);
        const title = role ? `${role}: ${data.meanings[role]}` : "no clear role";
        return members.length
          ? section(
              title,
              this.ranked(members, (map) => map.roles[role]?.score, role === "local"),
            )
          : [];
      });
    } else {
      const score = order.startsWith("role:") ? (map) => map.roles[name]?.score : (map) => map.measures[name];
      sections = [[this.ranked(maps, score, name === "local")]];
    }
    $("grid").replaceChildren(...sections.flat());
  }

  // `places` are maps and removed heads.
  layers(places) {
    const present = (key) => [...new Set(places.map((place) => place[key]))].sort((a, b) => a - b);
    const [layers, heads] = [present("layer"), present("head")];
    const removed = ({ name }) =>
      Object.assign(element("div", "gone removed", element("span", "", "removed")), { title: `${name} was removed` });
    const tiles = new Map(places.map((each) => [`${each.layer}.${each.head}`, this.tiles.get(each) ?? removed(each)]));
    const table = element(
      "div",
      "layers",
      element("div", "tick"),
      ...heads.map((head) => element("div", "tick", `H${head}`)),
    );
    table.style.setProperty("--heads", heads.length);
    for (const layer of layers) {
      table.append(
        this.layerButton(layer, this.means.get(layerName({ stack: places[0].stack, layer }))),
        ...heads.map((head) => tiles.get(`${layer}.${head}`) ?? element("div", "gone")),
      );
    }
    return table;
  }

  layerButton(layer, mean) {
    const button = Object.assign(element("button", "tick layer", `L${layer}`), { disabled: !mean, tabIndex: -1 });
    if (mean) Object.assign(button, { value: mean.name, title: "Its mean (M)", onclick: () => this.onChoose(mean) });
    return button;
  }

  ranked(maps, score, lowFirst, text = scoreText) {
    const list = element("div", "ranked");
    const rank = (map) => (score(map) == null ? -Number.MAX_VALUE : lowFirst ? -score(map) : score(map));
    for (const map of [...maps].sort((a, b) => rank(b) - rank(a))) {
      const tile = this.tiles.get(map);
      const name = map.name.replace(/^(enc|dec)oder/, "$1");
      const figure = element("span", "", score(map) == null ? "" : text(score(map)));
      tile.querySelector(".caption").replaceChildren(element("b", "", name), figure);
      list.append(tile);
    }
    return list;
  }

  mark(chosen) {
    const stop = chosen.members?.[0] ?? chosen;
    for (const [map, tile] of this.tiles) {
      tile.setAttribute("aria-selected", map === chosen);
      tile.tabIndex = map === stop ? 0 : -1;
    }
    for (const button of $("grid").querySelectorAll("button")) button.ariaPressed = button.value === chosen.name;
    if (document.activeElement.matches(".head")) this.tiles.get(chosen)?.focus();
  }

  // Scroll the grid alone: scrollIntoView would move the page, or the notebook around it.
  reveal() {
    const marked = $("grid").querySelector('[aria-selected="true"], [aria-pressed="true"]');
    if (!marked) return;
    const [box, frame] = [marked, $("overview")].map((each) => each.getBoundingClientRect());
    const toMiddle = (from, to) =>
      box[from] < frame[from] || box[to] > frame[to] - SCROLLBAR_PIXELS
        ? (box[from] + box[to] - frame[from] - frame[to]) / 2
        : 0;
    $("overview").scrollBy(toMiddle("left", "right"), toMiddle("top", "bottom"));
  }

  // A few at a time once `first` is done, so that the page answers while they fill in. `queryOf` gives the query that
  // is laid over a map's image.
  async paint(queryOf, first) {
    const painting = ++this.paintings;
    const waiting = [...this.tiles];
    $("grid").setAttribute("aria-busy", true);
    await first;
    const work = async () => {
      while (waiting.length) {
        const [next, tile] = waiting.shift();
        const map = await unpack(next);
        if (map.keys.picture) await loadPicture(map.keys.picture);
        if (painting !== this.paintings) return;
        paintThumbnail(tile.firstChild, map, queryOf(map));
        if (waiting.length % 8 === 0) await new Promise((resume) => setTimeout(resume));
      }
    };
    await Promise.all([work(), work(), work(), work()]);
    if (painting === this.paintings) $("grid").setAttribute("aria-busy", false);
  }

  // Up and down go by what is on the screen, so they work in any order and past removed heads.
  press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const tiles = [...$("grid").querySelectorAll(".head")];
    const [down, right] = ARROWS[event.key] ?? [];
    let next = { Home: tiles[0], End: tiles.at(-1) }[event.key];
    if (right) next = tiles[tiles.indexOf(event.target) + right] ?? event.target;
    if (down) {
      const here = event.target.getBoundingClientRect();
      const distance = (tile) => {
        const { top, left } = tile.getBoundingClientRect();
        return (top - here.top) * down > 1 ? Math.abs(top - here.top) * 1000 + Math.abs(left - here.left) : Infinity;
      };
      next = tiles.reduce((best, tile) => (distance(tile) < distance(best) ? tile : best), event.target);
    }
    if (!next) return;
    event.preventDefault();
    next.focus();
  }
}

function paintThumbnail(canvas, map, query) {
  if (map.keys.picture) {
    canvas.width = canvas.height = 2 * THUMBNAIL_PIXELS;
    paintOverlay(canvas.getContext("2d"), map, query, 0, 0, canvas.width, canvas.height);
    return;
  }
  // A browser that shrinks a canvas drops rows of it, so make none larger than its place on the screen.
  const room = Math.min(canvas.clientWidth || THUMBNAIL_PIXELS, THUMBNAIL_PIXELS) * devicePixelRatio;
  paintWeights(canvas, map, 0, 0, map.rows, map.columns, [Math.ceil(map.rows / room), Math.ceil(map.columns / room)]);
}
