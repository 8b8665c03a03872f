// What a widget needs in order to live in a notebook. Each widget gives anywidget `{ render: inNotebook(render) }`.

const OURS = ".wb-widget, .wb-column, .wb-split";
const NO_SHORTCUTS = "data-lm-suppress-shortcuts";
const KERNEL_GONE = "This widget's kernel was restarted or shut down. Run the cell again.";

/** The whole of the widget that a node is part of, or null. */
function wholeWidget(node) {
  let whole = null;
  for (let part = node.closest?.(OURS); part; part = part.parentElement?.closest(OURS)) whole = part;
  return whole;
}

/** Saving and running are the notebook's keys wherever the focus is. */
function isNotebookKey({ key, ctrlKey, metaKey, shiftKey, target }) {
  if (key === "Enter") return (shiftKey || ctrlKey || metaKey) && !target.matches("textarea");
  return key === "s" && (ctrlKey || metaKey);
}

function stopAtWidget(event) {
  if (isNotebookKey(event)) return;
  event.stopPropagation();
  if (event.key === "Escape") event.currentTarget.closest(".jp-Cell")?.focus({ preventScroll: true });
}

/** Keep keys from the notebook, where `m` changes a cell's type and `d d` deletes it. It covers ipywidgets' parts too. */
function keepKeys() {
  if (window.workbenchKeepsKeys) return;
  window.workbenchKeepsKeys = true;
  function onKey(event) {
    const whole = wholeWidget(event.target);
    if (!whole) return;
    // On a busy page, the S of Ctrl+S comes before the timer that Ctrl set below.
    if (isNotebookKey(event)) return event.target.removeAttribute(NO_SHORTCUTS);
    whole.addEventListener("keydown", stopAtWidget);
    // For JupyterLab versions that hear a key before we do. Their shortcuts match the focused element itself.
    event.target.setAttribute(NO_SHORTCUTS, "true");
    setTimeout(() => event.target.removeAttribute(NO_SHORTCUTS));
  }
  // A click on a widget's text or margin would otherwise give the focus to the cell.
  const onPress = (event) => wholeWidget(event.target)?.setAttribute("tabindex", -1);
  window.addEventListener("keydown", onKey, true);
  window.addEventListener("pointerdown", onPress, true);
}

/** Say so, once for the whole widget, if the kernel no longer listens. Only sending a message finds that out. */
function checkKernel(model, element) {
  try {
    model.send({ ask: "ping" });
  } catch {
    const whole = wholeWidget(element);
    if (!whole || whole.classList.contains("wb-orphan")) return;
    whole.classList.add("wb-orphan");
    whole.prepend(make("div", "wb wb-gone", {}, make("div", "wb-banner wb-warning", { role: "alert" }, KERNEL_GONE)));
  }
}

function inNotebook(render) {
  return ({ model, el }) => {
    keepKeys();
    const cleanUp = render({ model, el });
    const own = el.firstElementChild;
    const check = () => checkKernel(model, own);
    for (const use of ["pointerdown", "focusin", "input"]) own.addEventListener(use, check);
    model.on("comm_live_update", () => setTimeout(check, 500)); // ipywidgets' word of a restart
    return cleanUp;
  };
}
