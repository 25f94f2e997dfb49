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
  map.hasWholeCache = data.wholeCache.includes(map.name);
  map.score = data.scores?.values[map.name];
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

// A difference of weights has a sign, which its steps hold in one bit.
const isNegative = (step) => (step & data.signBit) > 0 && step !== data.notANumber;
const sizeOf = (step) => (isNegative(step) ? step - data.signBit : step);
const numberOf = (step) => (step === data.notANumber ? NaN : isNegative(step) ? -sizeOf(step) : step);

async function stepsOf(map) {
  const planes = await inflate(map.packed.textContent);
  const steps = new Uint16Array(planes.length / 2);
  for (let i = 0, size = steps.length; i < size; i++) steps[i] = planes[i] | (planes[size + i] << 8);
  return steps;
}

async function meanSteps(maps) {
  const sums = new Float32Array(maps[0].rows * maps[0].columns);
  for (const map of maps) (await stepsOf(map)).forEach((step, i) => (sums[i] += numberOf(step)));
  return Uint16Array.from(sums, (sum) => {
    const mean = Math.round(sum / maps.length);
    return Number.isNaN(mean) ? data.notANumber : mean < 0 ? data.signBit - mean : mean;
  });
}

const layerName = ({ stack, layer }) => (stack ? `${stack}.${layer}` : `${layer}`);

// Each layer's mean over its heads, as a map that is named like "5.mean".
function layerMeans(maps) {
  return [...new Set(maps.map(layerName))].map((layer) => {
    const members = maps.filter((map) => layerName(map) === layer);
    return { ...members[0], name: `${layer}.mean`, members, measures: {}, roles: {}, held: [], score: undefined };
  });
}

// Maps stay compressed until they are drawn: a long input costs memory for one head, not for all.
async function unpack(map) {
  const steps = await (map.members ? meanSteps(map.members) : stepsOf(map));
  const sizes = data.signBit ? steps.map(sizeOf) : steps;
  const { notANumber } = data;
  let peak = 1;
  for (let i = 0; i < steps.length; i++) if (sizes[i] > peak && sizes[i] !== notANumber) peak = sizes[i];
  return { ...map, steps, sizes, peak, at: (row, column) => steps[row * map.columns + column] };
}

const weightText = (step) => (numberOf(step) / ONE).toFixed(data.digits);
const lowestText = (map) => (data.signBit ? weightText(data.signBit + map.peak) : "0");
const scoreText = (score) => (score == null ? "none" : score.toFixed(2));

// Scores come in any size. All get the digits that the largest needs.
function valueText(value) {
  const size = Math.floor(Math.log10(data.scores.reach));
  if (size < -3 || size > 4) return value.toExponential(1);
  return value.toFixed(Math.max(0, 2 - size)).replace(/^-(?=[0.]+$)/, ""); // no minus zero
}

const HUES = {
  previous: 150,
  next: 195,
  self: 255,
  duplicate: 345,
  induction: 30,
  retrieval: 55,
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
    const beside = (at, size, room) => clamp(at + 16 + size < room ? at + 16 : at - 12 - size, 4, room - size - 4);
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
