// What every widget's script starts with. Text from a checkpoint only ever goes into text nodes and attributes.

/** An element. A property whose name has a dash, and `role`, become attributes; strings become text. */
function make(tag, className, properties = {}, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  for (const [key, value] of Object.entries(properties)) {
    if (key.includes("-") || key === "role") element.setAttribute(key, value);
    else element[key] = value;
  }
  element.append(...children);
  return element;
}

const button = (text, onclick, more = {}) => make("button", "wb-button", { onclick, ...more }, text);
const quiet = (...content) => make("span", "wb-quiet", {}, ...content);

/** A widget's outer element. */
const frame = (className, ...children) => make("div", `wb wb-widget ${className}`, {}, ...children);

/** Run `redraw`, which replaces what `element` holds, and give the focus to the control that takes the old one's place. */
function keepingFocus(element, redraw) {
  const controls = () => [...element.querySelectorAll("button, [tabindex]")];
  const focused = controls().indexOf(document.activeElement);
  redraw();
  if (focused >= 0) controls().slice(focused).find((control) => !control.disabled)?.focus({ preventScroll: true });
}

function save(model, trait, value) {
  model.set(trait, value);
  model.save_changes();
}

/** Run the kernel's `_answer_<what>`. The reply's binary part, if any, is an ArrayBuffer under `data`. */
function ask(model, what, details = {}, onProgress = () => {}) {
  const id = Math.random().toString(36).slice(2);
  return new Promise((resolve, reject) => {
    function receive(reply, buffers) {
      if (reply.id !== id) return;
      if (reply.progress) return onProgress(reply.progress);
      model.off("msg:custom", receive);
      if (reply.error) return reject(new Error(reply.error));
      const view = buffers?.[0];
      resolve({ ...reply, data: view?.buffer.slice(view.byteOffset, view.byteOffset + view.byteLength) });
    }
    model.on("msg:custom", receive);
    try {
      model.send({ id, ask: what, with: details });
    } catch {
      model.off("msg:custom", receive); // the kernel is gone, which notebook.js says once for the whole widget
    }
  });
}

/** Wrap async work so that calls made while it runs become one more run, and the kernel never has a queue. */
function oneAtATime(work) {
  let running = false;
  let again = false;
  return async () => {
    again = true;
    if (running) return;
    running = true;
    try {
      while (again) {
        again = false;
        await work();
      }
    } finally {
      running = false;
    }
  };
}

/** A banner for errors. `show("")` hides it, and `watch(promise)` shows how that ends. */
function errorBanner() {
  const element = make("div", "wb-banner wb-error", { hidden: true, role: "alert" });
  const show = (message) => Object.assign(element, { textContent: message, hidden: !message });
  const watch = (promise) =>
    promise.then(
      () => show(""),
      (failure) => show(failure.message),
    );
  return { element, show, watch };
}

/** Call `actions[event.key]`, and keep that key from the page. */
function onKeys(element, actions) {
  element.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(actions, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    event.stopPropagation();
    actions[event.key](event);
  });
}

/** A press of the mouse gives a canvas the focus, and goes no further. With shift held, the notebook would select cells. */
function keepPresses(canvas) {
  canvas.onmousedown = (event) => {
    event.preventDefault();
    event.stopPropagation();
    canvas.focus({ preventScroll: true });
  };
}

/** Whether an element is on a dark theme, going by the colour of its text. */
function isDark(element) {
  const [red, green, blue] = (getComputedStyle(element).color.match(/[\d.]+/g) ?? []).map(Number);
  return red + green + blue > 384;
}

/** Call `redraw` when the element is resized or the theme changes. Returns the function that stops it. */
function onRestyle(element, redraw) {
  const resizes = new ResizeObserver(redraw);
  resizes.observe(element);
  // Front ends mark a new theme on <html> or <body>. JupyterLab hides the page for a frame as it does so.
  let colour = getComputedStyle(element).color;
  const recolour = () => colour !== (colour = getComputedStyle(element).color) && redraw();
  const themes = new MutationObserver(() => requestAnimationFrame(() => requestAnimationFrame(recolour)));
  for (const marked of [document.documentElement, document.body]) themes.observe(marked, { attributes: true });
  return () => (resizes.disconnect(), themes.disconnect());
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const grouped = (count) => count.toLocaleString("en-US");
