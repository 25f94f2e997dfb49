// The page's data, as page.py wrote it, and small helpers for the other scripts.

const $ = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

// Strings become text nodes, so nothing in the data is ever parsed as markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

const data = JSON.parse($("data").textContent);
const packed = [...$("weights").children];
$("weights").remove();
const ONE = 10 ** data.digits;

for (const [number, map] of data.samples.flat().entries()) {
  map.packed = packed[number];
  map.queries = data.axes[map.queries];
  map.keys = data.axes[map.keys];
  map.rows = map.queries.tokens.length;
  map.columns = map.keys.tokens.length;
  map.roles = data.roles[map.name] ?? map.patterns;
  map.held = Object.keys(map.roles).filter((name) => map.roles[name].held);
}

async function inflate(text) {
  let bytes;
  if (Uint8Array.fromBase64) {
    bytes = Uint8Array.fromBase64(text);
  } else {
    const binary = atob(text);
    bytes = new Uint8Array(binary.length);
    for (let i = 0; i < binary.length; i++) bytes[i] = binary.charCodeAt(i);
  }
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

// Maps stay compressed until they are drawn: a long input costs memory for one head, not for all.
async function unpack(map) {
  const planes = await inflate(map.packed.textContent);
  const steps = new Uint16Array(planes.length / 2);
  const { notANumber } = data;
  let peak = 1;
  for (let i = 0, size = steps.length; i < size; i++) {
    const step = (steps[i] = planes[i] | (planes[size + i] << 8));
    if (step > peak && step !== notANumber) peak = step;
  }
  return { ...map, steps, peak, at: (row, column) => steps[row * map.columns + column] };
}

const weightText = (step) => (step === data.notANumber ? "NaN" : (step / ONE).toFixed(data.digits));
const scoreText = (score) => (score == null ? "none" : score.toFixed(2));

const HUES = {
  previous: 150,
  next: 195,
  self: 255,
  duplicate: 345,
  induction: 30,
  semantic: 85,
  topical: 115,
  local: 295,
  adjacent: 150,
};
const RESTING = ["first", "delimiter"]; // most heads of most models: grey, so that the others stand out

function roleElement(tag, name) {
  const made = element(tag, RESTING.includes(name) ? "role resting" : "role", name);
  const hue = [...name].reduce((sum, letter) => sum * 31 + letter.codePointAt(0), 0) % 360;
  made.style.setProperty("--hue", Object.hasOwn(HUES, name) ? HUES[name] : hue);
  return made;
}

const tooltip = {
  show(x, y, ...children) {
    const box = $("tooltip");
    box.replaceChildren(...children);
    box.hidden = false;
    box.style.left = box.style.top = 0;
    const beside = (at, size, room) => Math.max(4, at + 16 + size < room ? at + 16 : at - 12 - size);
    const left = beside(x, box.offsetWidth, document.documentElement.clientWidth);
    box.style.top = `${beside(y, box.offsetHeight, innerHeight)}px`;
    box.style.left = `${left}px`;
  },

  hide() {
    $("tooltip").hidden = true;
  },

  token(lead, axis, position) {
    const [label, exact] = [axis.labels[position], axis.tokens[position]];
    const entry = element("div", "entry", lead, element("bdi", "label", label));
    if (exact !== label) entry.append(element("bdi", "exact", exact));
    entry.append(element("span", "position", `#${position}`));
    return entry;
  },

  showWeight(x, y, map, row, column) {
    this.show(
      x,
      y,
      element("div", "weight", weightText(map.at(row, column))),
      this.token(element("span", "side", "query"), map.queries, row),
      this.token(element("span", "side", "key"), map.keys, column),
    );
  },
};
