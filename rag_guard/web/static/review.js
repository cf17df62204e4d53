// The review page: its keys, its draft, and the trail that undo walks back.

import { $, fail, post, root, visitor } from "./console.js";

// The second press of a double press lands on the next answer. Nobody has read it this soon.
const READING_MS = 600;

const form = $("#review");
const id = form && decodeURIComponent(form.dataset.id);
const inQueue = !form || form.dataset.inQueue === "1";

// Kept per tab, so that a draft outlives a reload and undo never reaches into another tab's work.
const slot = (name) => `rag-guard ${JSON.stringify([root, visitor, name])}`;
const recall = (name) => JSON.parse(sessionStorage.getItem(slot(name)));
const forget = (name) => sessionStorage.removeItem(slot(name));
function keep(name, value) {
  try {
    sessionStorage.setItem(slot(name), JSON.stringify(value));
  } catch {
    // A full storage must not stop the review.
  }
}
const draft = `draft ${id}`;
const trail = (inQueue && recall("trail")) || [];

function typed() {
  const data = new FormData(form);
  return {
    issues: data.getAll("issues"),
    rating: Number(data.get("rating")) || null,
    correction: form.elements.correction.value,
    note: form.elements.note.value,
  };
}

function restore({ issues, rating, correction, note }) {
  for (const box of form.elements.issues) box.checked = issues.includes(box.value);
  form.elements.rating.value = rating ?? "";
  form.elements.correction.value = correction;
  form.elements.note.value = note;
}

let state; // "busy" during a request, then "reading" for a moment, then "ready"
function enter(next) {
  document.body.dataset.state = state = next;
  if (next === "reading") setTimeout(() => state === "reading" && enter("ready"), READING_MS);
}

/** One change at a time. After a success the page stays busy until the next one replaces it. */
async function change(failure, work, atOnce = false) {
  if (state === "busy" || (state === "reading" && !atOnce)) return;
  enter("busy");
  fail("");
  try {
    await work();
  } catch (error) {
    const advice = { 401: " Reload the page to sign in.", 409: "" }[error.status] ?? " Try again.";
    fail(`${failure} ${error.message}${advice}${form ? " What you typed is kept." : ""}`);
    // Only a deliberate second press may overrule another label.
    if (error.reply?.seen) form.dataset.seen = error.reply.seen;
    enter("reading");
  }
}

function moveOn(did) {
  if (!inQueue) return location.reload();
  const about = ($("#question") ?? $("#answer"))?.textContent ?? id;
  keep("trail", [...trail.slice(-49), { id, did, about: [...about].slice(0, 80).join("") }]);
  open(root);
}

function open(address) {
  history.scrollRestoration = "manual";
  location.replace(address);
}

const label = (grounded) =>
  change("Not saved.", async () => {
    await post("label", { id, grounded, seen: Number(form.dataset.seen), ...typed() });
    forget(draft);
    moveOn(grounded ? "Labelled grounded" : "Labelled ungrounded");
  });

const skip = () =>
  change("Not skipped.", async () => {
    await post("skip", { id }).catch(unless(404));
    moveOn("Skipped");
  });

const unless = (...statuses) => (error) => {
  if (!statuses.includes(error.status)) throw error;
};

const canUndo = inQueue ? trail.length > 0 : form.dataset.ownLabel === "1";
async function goBack() {
  const last = inQueue ? trail.at(-1) : { id };
  // If the label has gone already, the answer's page says what became of it.
  if (last.did !== "Skipped") await post("undo", { id: last.id }).catch(unless(404, 409));
  if (!inQueue) return location.reload();
  keep("trail", trail.slice(0, -1));
  open(`${root}?${new URLSearchParams({ id: last.id })}`);
}

// A slip can be undone at once. Only an undo that follows another has to wait.
const undo = () => change("Not undone.", goBack, !location.search);

let doubt = 0;
function showDoubt(number, ...scrolled) {
  doubt = number;
  for (const each of document.querySelectorAll("[data-doubt]")) {
    each.classList.toggle("chosen", each.dataset.doubt.split(" ").includes(`${number}`));
  }
  const [evidence, panel] = [$(".sources .chosen"), $(".sources")];
  if (evidence) {
    evidence.closest(".source").open = true;
    const top = evidence.getBoundingClientRect().top - panel.getBoundingClientRect().top;
    panel.scrollBy(0, top - panel.clientHeight / 2);
  }
  for (const selector of scrolled) $(selector)?.scrollIntoView({ block: "nearest" });
}

function stepDoubt(step) {
  const count = document.querySelectorAll(".doubt-card").length;
  const next = doubt || step > 0 ? ((doubt + step + count - 1) % count) + 1 : count;
  if (count) showDoubt(next, ".doubt-card.chosen");
}

function rate(value) {
  const { rating } = form.elements;
  rating.value = rating.value === value ? "" : value;
  keep(draft, typed());
}

function copyAnswer() {
  const { correction } = form.elements;
  const said = [...$("#answer").childNodes].filter((node) => !node.matches?.(".reasoning"));
  correction.value += (correction.value && "\n") + said.map((node) => node.textContent).join("");
  correction.focus();
  keep(draft, typed());
}

const acts = {
  help: () => $("#help").showModal(),
  undo: () => canUndo && undo(),
  ...(form && { grounded: () => label(true), ungrounded: () => label(false), copy: copyAnswer }),
  ...(form && inQueue && { skip }),
};
const keys = {
  "?": acts.help,
  z: acts.undo,
  g: acts.grounded,
  u: acts.ungrounded,
  s: acts.skip,
  ...(form && {
    j: () => stepDoubt(1),
    k: () => stepDoubt(-1),
    i: () => form.elements.issues[0].focus(),
    c: () => form.elements.correction.focus(),
    n: () => form.elements.note.focus(),
    ...Object.fromEntries([..."12345"].map((value) => [value, () => rate(value)])),
  }),
};

const useKeys = $("#use-keys");
useKeys.checked = localStorage.getItem("rag-guard keys") !== "false";
useKeys.addEventListener("change", () => localStorage.setItem("rag-guard keys", useKeys.checked));

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || $("#help").open) return;
  if (event.target.matches("textarea")) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  // On a keyboard without Latin letters, the key in the same place.
  const key = /^\p{L}$/u.test(event.key) && event.key > "z" ? event.code.slice(3) : event.key;
  const act = useKeys.checked && keys[key.toLowerCase()];
  if (!act) return;
  event.preventDefault();
  if (!event.repeat) act();
});

addEventListener("click", ({ target }) => {
  acts[target.closest("[data-act]")?.dataset.act]?.();
  const marked = target.closest("[data-doubt]");
  if (marked && getSelection().isCollapsed) {
    const scrolled = marked.closest("#answer") ? [".doubt-card.chosen"] : [];
    showDoubt(parseInt(marked.dataset.doubt), ...scrolled);
  }
});

if (form) {
  if (recall(draft)) restore(recall(draft));
  form.addEventListener("input", () => keep(draft, typed()));
  form.addEventListener("submit", (event) => event.preventDefault());
}
if ($("#last")) {
  const last = trail.at(-1);
  const about = Object.assign(document.createElement("bdi"), { textContent: last?.about });
  if (last) $("#last").append(`${last.did}: `, about);
  $("[data-act=undo]").disabled = !canUndo;
}
// A page that comes back from the browser's cache would still be busy, and out of date.
addEventListener("pageshow", (event) => event.persisted && location.reload());
enter("reading");
