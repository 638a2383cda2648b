// A table, a chart or the row of tabs is one tab stop, and the arrow keys move inside it.

const CONTROLS = "button:enabled, [role=button]";

// The place that a key leads to in a list, if it leads anywhere.
function stepped({ key, altKey, ctrlKey, metaKey }, place, length, strides) {
  if (altKey || ctrlKey || metaKey) return undefined; // Alt and an arrow is the browser's Back.
  const to = { Home: 0, End: length - 1 }[key] ?? place + strides[key];
  return Number.isNaN(to) ? undefined : Math.max(0, Math.min(to, length - 1));
}

// With `activates`, arriving at a control presses it, as with radio buttons.
function oneStop(group, { stops = [...group.querySelectorAll(CONTROLS)], current, activates } = {}) {
  const enter = (stop) => {
    for (const each of group.querySelectorAll(CONTROLS)) each.tabIndex = each === stop ? 0 : -1;
  };
  enter(current ?? stops[0]);
  group.addEventListener("focusin", ({ target }) => target.matches(CONTROLS) && enter(target));
  group.addEventListener("keydown", (event) => {
    const strides = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 };
    const usable = stops.filter((stop) => stop.checkVisibility());
    const next = usable[stepped(event, usable.indexOf(event.target), usable.length, strides)];
    if (!next || event.defaultPrevented) return;
    event.preventDefault();
    next.focus();
    if (activates) next.dispatchEvent(new Event("click"));
  });
  return group;
}

function groupNamed(name) {
  return [...document.querySelectorAll("[data-group]")].find((each) => each.dataset.group === name);
}

const stopOf = (name) => groupNamed(name)?.querySelector('[tabindex="0"]');

// Redrawing replaces the focused control, which would send the keyboard back to the top.
function keepingFocus(redraw) {
  const active = document.activeElement;
  const [group, name] = [active.closest("[data-group]")?.dataset.group, active.dataset.focus];
  redraw();
  if (active.isConnected || !group) return;
  const controls = [...groupNamed(group)?.querySelectorAll(CONTROLS) ?? []];
  const same = name && controls.findLast((control) => control.dataset.focus === name);
  (same ?? stopOf(group))?.focus({ preventScroll: true });
}
