// The URL holds the state, so that a link shows what its sender saw and Back undoes a choice.

class Address {
  constructor(onFollow) {
    const listen = (type, handle) => addEventListener(type, handle, true);
    listen("hashchange", () => {
      this.keyed = null;
      onFollow(this.read());
    });
    listen("pointerdown", () => (this.key = null));
    listen("keydown", (event) => (this.key = event));
    listen("keyup", () => {
      this.key = null;
      if (this.unwritten) this.set("replaceState", this.unwritten);
    });
  }

  read() {
    return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  }

  // Key presses that change one `part` of the state, one after another, make one entry in the history.
  write(state, part) {
    const continues = this.key && this.keyed === part;
    this.keyed = this.key && part;
    // Browsers drop changes that come as fast as a held key repeats, so those wait for its release.
    if (continues && this.key.repeat) this.unwritten = state;
    else this.set(continues ? "replaceState" : "pushState", state);
  }

  set(method, { query, ...rest }) {
    this.unwritten = null;
    if (location.protocol === "about:") return; // a notebook's frame has no URL of its own
    const hash = new URLSearchParams(query === "0" ? rest : { ...rest, query });
    history[method](null, "", Object.assign(new URL(location), { hash }));
  }
}
