// No ids and no globals: a page may hold many views, or the same one twice.
(() => {
  "use strict";

  const INK = [240, 120, 20];
  const LISTED = 5;

  function bytes(base64) {
    const text = atob(base64);
    const out = new Uint8Array(text.length);
    for (let i = 0; i < text.length; i++) out[i] = text.charCodeAt(i);
    return out;
  }

  // The mean of some heads of a layer, as (rows, columns). Undoes `_encode` in _page.py.
  function decode(layer, heads, rows, columns) {
    const levels = bytes(layer.levels);
    const peaks = new DataView(bytes(layer.peaks).buffer);
    const map = new Float32Array(rows * columns);
    for (const head of heads) {
      for (let row = 0; row < rows; row++) {
        const source = head * rows + row;
        const scale = peaks.getFloat32(4 * source, true) / 255 ** 2 / heads.length;
        for (let column = 0; column < columns; column++) {
          map[row * columns + column] += scale * levels[source * columns + column] ** 2;
        }
      }
    }
    return map;
  }

  function peak(weights) {
    return weights.reduce((most, weight) => (weight > most ? weight : most), 0) || 1;
  }

  function paint(canvas, map) {
    const image = new ImageData(canvas.width, canvas.height);
    const most = peak(map);
    for (let i = 0; i < map.length; i++) {
      for (let channel = 0; channel < 3; channel++) image.data[4 * i + channel] = INK[channel];
      image.data[4 * i + 3] = (255 * map[i]) / most;
    }
    canvas.getContext("2d").putImageData(image, 0, 0);
  }

  // Labels enter the page here alone, as text.
  function add(parent, tag, text, className = "") {
    const element = document.createElement(tag);
    Object.assign(element, { textContent: text, className, dir: "auto" });
    return parent.appendChild(element);
  }

  function mount(root) {
    const find = (selector) => root.querySelector(selector);
    const data = JSON.parse(find("script[type='application/json']").textContent);
    const [layerMenu, headMenu, canvas] = [".pn-layer", ".pn-head", "canvas"].map(find);
    const strip = (selector, tag, labels) =>
      labels.map((label) => add(find(selector), tag, label, "pn-token"));

    // Whole maps need one strip of tokens; partial ones have their queries in a strip above it.
    const keys = strip(".pn-keys", data.queries ? "span" : "button", data.keys);
    const queries = data.queries ? strip(".pn-queries", "button", data.queries) : keys;
    let map;
    let query = 0;

    function showQuery(next) {
      queries[query].removeAttribute("aria-current");
      query = next;
      queries[query].setAttribute("aria-current", "true");

      const weights = map.subarray(query * keys.length, (query + 1) * keys.length);
      const most = peak(weights);
      keys.forEach((key, i) => {
        key.style.setProperty("--shade", weights[i] / most || 0);
        key.title = weights[i].toFixed(3);
      });

      const list = find(".pn-top");
      const order = [...weights.keys()].sort((a, b) => weights[b] - weights[a]);
      list.replaceChildren();
      for (const i of order.slice(0, LISTED)) {
        add(list.appendChild(document.createElement("li")), "bdi", data.keys[i]);
        list.lastChild.prepend(weights[i].toFixed(3) + "  ");
      }

      const share = 100 / queries.length;
      Object.assign(find(".pn-marker").style, { top: `${query * share}%`, height: `${share}%` });
    }

    function showHead() {
      const layer = data.layers[layerMenu.selectedIndex];
      const head = headMenu.selectedIndex;
      const heads = head < layer.heads ? [head] : [...Array(layer.heads).keys()];
      map = decode(layer, heads, queries.length, keys.length);
      paint(canvas, map);
      showQuery(query);
    }

    function showLayer() {
      const names = data.heads.slice(0, data.layers[layerMenu.selectedIndex].heads);
      if (names.length > 1) names.push("mean");
      const chosen = headMenu.value;
      headMenu.replaceChildren(...names.map((name) => new Option(name, name)));
      if (names.includes(chosen)) headMenu.value = chosen;
      showHead();
    }

    queries.forEach((button, i) => {
      button.type = "button";
      button.onmouseenter = button.onfocus = () => showQuery(i);
    });
    layerMenu.append(...data.layers.map((layer) => new Option(layer.number)));
    layerMenu.onchange = showLayer;
    headMenu.onchange = showHead;
    Object.assign(canvas, { width: keys.length, height: queries.length });
    find(".pn-hint").textContent = "Hover or focus a token to see what it attends to.";
    showLayer();
  }

  // Some notebooks run a script away from its markup, so `currentScript` cannot find the view.
  for (const root of document.querySelectorAll(".prenorm-view:not([data-ready])")) {
    root.dataset.ready = "";
    mount(root);
  }
})();
