// The review page: its keys, its draft, and the trail that undo walks back.

import { $, fail, post, root, visitor } from "./console.js";
import * as claims from "./claims.js";

// The second press of a double press lands on the next answer. Nobody has read it this soon.
const READING_MS = 600;
const RENEW_MS = 60_000;

const form = $("#review");
const id = form && decodeURIComponent(form.dataset.id);
const inQueue = !form || form.dataset.inQueue === "1";

// Kept per tab, so that a draft outlives a reload and undo never reaches into another tab's work.
const slot = (name) => `rag-guard ${JSON.stringify([root, name])}`;
const recall = (name) => JSON.parse(sessionStorage.getItem(slot(name)));
const forget = (name) => sessionStorage.removeItem(slot(name));
function keep(name, value) {
  try {
    sessionStorage.setItem(slot(name), JSON.stringify(value));
  } catch {
    // A full storage must not stop the review.
  }
}
// A draft also outlives a change of name. Undo acts only on one's own labels.
const [draft, ownTrail] = [`draft ${id}`, `trail ${visitor}`];
const cameBack = Boolean(location.search);
if (form) claims.restore(JSON.parse(form.dataset.judged));
const filled = form && typed();
const trail = (inQueue && recall(ownTrail)) || [];

function typed() {
  const data = new FormData(form);
  return {
    issues: data.getAll("issues"),
    rating: Number(data.get("rating")) || null,
    correction: form.elements.correction.value,
    note: form.elements.note.value,
    claims: claims.judged(),
  };
}

/** An earlier ungrounded label fills the form. What it found wrong is no part of a grounded one. */
function meant(grounded) {
  const now = typed();
  if (!grounded || form.dataset.fromUngrounded !== "1") return now;
  const same = (a, b) => JSON.stringify(a) === JSON.stringify(b);
  if (same(now.issues, filled.issues)) now.issues = [];
  if (now.correction === filled.correction) now.correction = "";
  now.claims = now.claims.filter((each) => each.grounded || !filled.claims.some((old) => same(old, each)));
  return now;
}

function keepDraft() {
  keep(draft, typed());
  // So that a reload comes back to this answer, even if the hold on it has gone to another.
  if (inQueue) history.replaceState(null, "", `?${new URLSearchParams({ id })}`);
}

let renewed = Date.now();
function renewHold() {
  if (!inQueue || state !== "ready" || Date.now() - renewed < RENEW_MS) return;
  renewed = Date.now();
  post("hold", { id }).catch(() => {}); // Saving the label will say what is wrong.
}

function restore({ issues, rating, correction, note, claims: judged = [] }) {
  claims.restore(judged);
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

function moveOn(did, seen) {
  if (!inQueue) return location.reload();
  const about = ($("#question") ?? $("#answer"))?.textContent ?? id;
  keep(ownTrail, [...trail.slice(-49), { id, did, seen, about: [...about].slice(0, 80).join("") }]);
  open(root);
}

function open(address) {
  history.scrollRestoration = "manual";
  location.replace(address);
}

const label = (grounded) =>
  change("Not saved.", async () => {
    const label = { id, grounded, seen: Number(form.dataset.seen), ...meant(grounded) };
    if (grounded && label.claims.some((each) => !each.grounded)) {
      throw Object.assign(new Error("You marked a sentence as wrong, so it is not grounded."), { status: 409 });
    }
    const { seen } = await post("label", label);
    forget(draft);
    moveOn(grounded ? "Labelled grounded" : "Labelled ungrounded", seen);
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
  const last = inQueue ? trail.at(-1) : { id, seen: Number(form.dataset.seen) };
  if (last.did !== "Skipped") {
    await post("undo", { id: last.id, seen: last.seen ?? -1 }).catch((error) => {
      unless(404, 409)(error);
      keep("notice", `Not undone. ${error.message}`); // The answer's page shows the rest.
    });
  }
  if (!inQueue) return location.reload();
  keep(ownTrail, trail.slice(0, -1));
  open(`${root}?${new URLSearchParams({ id: last.id })}`);
}

// A slip can be undone at once. Only an undo that follows another has to wait.
const undo = () => change("Not undone.", goBack, !cameBack);

function rate(value) {
  const { rating } = form.elements;
  rating.value = rating.value === value ? "" : value;
  keepDraft();
}

function copyAnswer() {
  const { correction } = form.elements;
  correction.value += (correction.value && "\n") + $("#answer").dataset.text;
  correction.focus();
  keepDraft();
}

function judge(grounded) {
  if (state !== "busy" && claims.judge(grounded)) keepDraft();
}

const acts = {
  help: () => $("#help").showModal(),
  undo: () => canUndo && undo(),
  ...(form && { grounded: () => label(true), ungrounded: () => label(false), copy: copyAnswer }),
  ...(form && { right: () => judge(true), wrong: () => judge(false), ...claims.acts }),
  ...(form && inQueue && { skip }),
};
const keys = {
  "?": acts.help,
  z: acts.undo,
  g: acts.grounded,
  u: acts.ungrounded,
  s: acts.skip,
  ...(form && {
    j: acts.next,
    k: acts.previous,
    l: () => claims.step(1),
    h: () => claims.step(-1),
    d: acts.right,
    x: acts.wrong,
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
  const button = target.closest("[data-act]");
  acts[button?.dataset.act]?.(button);
});

if (form) {
  if (recall(draft)) restore(recall(draft));
  form.addEventListener("input", keepDraft);
  for (const kind of ["input", "pointerdown", "keyup", "wheel"]) addEventListener(kind, renewHold);
  form.addEventListener("submit", (event) => event.preventDefault());
}
fail(recall("notice") ?? "");
forget("notice");
if ($("#last")) {
  const last = trail.at(-1);
  const about = Object.assign(document.createElement("bdi"), { textContent: last?.about });
  if (last) $("#last").append(`${last.did}: `, about);
  $("[data-act=undo]").disabled = !canUndo;
}
// A page that comes back from the browser's cache would still be busy, and out of date.
addEventListener("pageshow", (event) => event.persisted && location.reload());
enter("reading");
