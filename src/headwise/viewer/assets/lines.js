// The chosen head as lines from queries (side 0) to keys (side 1).

const MOST_LINES = 3000;
const STRONGEST_LISTED = 5;

class Lines {
  constructor() {
    this.canvas = $("lines");
    this.scroller = $("columns");
    this.lists = [$("queries"), $("keys")];
    this.chosen = null;
    this.tinted = [];
    this.lists.forEach((list, side) => {
      list.addEventListener("pointermove", ({ target }) => {
        const item = target.closest("li");
        if (item && !item.classList.contains("chosen")) this.point({ side, index: item.value });
      });
      list.addEventListener(
        "click",
        ({ target }) => target.closest("li") && this.point({ side, index: target.closest("li").value }),
      );
      list.addEventListener("pointerleave", (event) => event.pointerType === "touch" || this.point(null));
    });
    this.scroller.addEventListener("scroll", () => this.draw());
    this.scroller.addEventListener("blur", () => tooltip.hide());
    this.scroller.addEventListener("keydown", (event) => this.press(event));
  }

  show(map) {
    [map.queries, map.keys].forEach((axis, side) => {
      if (axis === this.axes?.[side]) return;
      const items = document.createDocumentFragment();
      axis.labels.forEach((label, index) => {
        items.append(
          Object.assign(element("li", index === axis.second ? "second" : "", element("bdi", "", label)), {
            value: index,
          }),
        );
      });
      this.lists[side].replaceChildren(items);
      this.lists[side].style.setProperty("--width", `${Math.ceil(labelWidth(axis) * 1.08) + 12}px`);
      this.chosen = null;
    });
    this.map = map;
    this.axes = [map.queries, map.keys];
    this.row = clamp(Math.floor(this.scroller.clientHeight / Math.max(map.rows, map.columns)), 16, 26);
    this.scroller.style.setProperty("--row", `${this.row}px`);
    this.highlight(this.chosen);
  }

  // The chosen token's weights with each token of the other side, strongest first.
  partners() {
    const { side, index } = this.chosen;
    return this.axes[1 - side].tokens
      .map((_, other) => ({ other, step: side ? this.map.at(other, index) : this.map.at(index, other) }))
      .filter(({ step }) => step > 0)
      .sort((a, b) => sizeOf(b.step) - sizeOf(a.step));
  }

  highlight(chosen) {
    this.chosen = chosen;
    this.scroller.querySelector(".chosen")?.classList.remove("chosen");
    for (const item of this.tinted.splice(0)) item.style.removeProperty("--weight");
    if (chosen) {
      const item = this.lists[chosen.side].children[chosen.index];
      item.classList.add("chosen");
      for (const { other, step } of this.partners().slice(0, 200)) {
        this.tinted.push(this.lists[1 - chosen.side].children[other]);
        this.tinted.at(-1).style.setProperty("--weight", Math.min(sizeOf(step) / this.map.peak, 1));
      }
    }
    this.draw();
  }

  // Scroll this list alone: scrollIntoView would move the page, or the notebook around it.
  follow(chosen) {
    const top = chosen?.index * this.row;
    const { scrollTop, clientHeight } = this.scroller;
    if (chosen && Math.abs(top - scrollTop - clientHeight / 2) > 0.3 * clientHeight)
      this.scroller.scrollTop = top - clientHeight / 2;
    this.highlight(chosen);
  }

  point(chosen) {
    if (!chosen) {
      this.highlight(null);
      return tooltip.hide();
    }
    this.highlight(chosen);
    const { side, index } = chosen;
    const { left, bottom } = this.lists[side].children[index].getBoundingClientRect();
    const strongest = this.partners().slice(0, STRONGEST_LISTED);
    tooltip.show(
      left,
      bottom,
      tooltip.token(element("span", "side", side ? "key" : "query"), this.axes[side], index),
      ...strongest.map(({ other, step }) =>
        tooltip.token(element("span", "weight", weightText(step)), this.axes[1 - side], other),
      ),
    );
    // Beside the panel where there is room, so that it hides no line.
    const beside = this.scroller.getBoundingClientRect().left - $("tooltip").offsetWidth - 6;
    if (beside > 0) $("tooltip").style.left = `${beside}px`;
  }

  press(event) {
    if (event.key === "Escape") return this.point(null);
    if (!ARROWS[event.key] || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const [down, right] = ARROWS[event.key];
    const side = clamp((this.chosen?.side ?? 0) + right, 0, 1);
    const index = this.chosen
      ? this.chosen.index + down * (event.shiftKey ? 10 : 1)
      : Math.ceil(this.scroller.scrollTop / this.row);
    this.follow({ side, index: clamp(index, 0, this.axes[side].tokens.length - 1) });
    this.point(this.chosen);
  }

  draw() {
    const { pen, height } = blank(this.canvas);
    const { map, row, chosen } = this;
    const scroll = this.scroller.scrollTop;
    const lines = chosen
      ? this.partners().map(({ other, step }) =>
          chosen.side ? [other, chosen.index, step] : [chosen.index, other, step],
        )
      : linesFrom(map, Math.floor(scroll / row), Math.min(map.rows, (scroll + height) / row));
    pen.translate(0, -scroll);
    paintLines(pen, map, lines, this.lists[0].offsetWidth + 1, this.lists[1].offsetLeft - 1, row, chosen ? 0.5 : 0.9);
  }
}

// The [query, key, step] of a range of queries' visible weights, strongest first.
function linesFrom(map, first, stop) {
  const lines = [];
  for (let query = first; query < stop; query++) {
    for (let key = 0; key < map.columns; key++) {
      if (sizeOf(map.at(query, key)) > map.peak / 100) lines.push([query, key, map.at(query, key)]);
    }
  }
  return lines.sort((a, b) => sizeOf(b[2]) - sizeOf(a[2]));
}

// Tokens stand `row` pixels apart. A lower `contrast` shows more of the weak lines.
function paintLines(pen, map, lines, left, right, row, contrast) {
  pen.save();
  pen.lineCap = "round";
  for (const [query, key, step] of lines.slice(0, MOST_LINES)) {
    if (step === data.notANumber) continue;
    pen.strokeStyle = isNegative(step) ? theme.negative : theme.line;
    pen.globalAlpha = (sizeOf(step) / map.peak) ** contrast;
    pen.lineWidth = 0.8 + (1.4 * sizeOf(step)) / map.peak;
    pen.beginPath();
    pen.moveTo(left, (query + 0.5) * row);
    pen.lineTo(right, (key + 0.5) * row);
    pen.stroke();
  }
  pen.restore();
}
