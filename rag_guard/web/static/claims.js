// The claims of an answer: the way from each to its evidence and back, and what is said of each.

import { $ } from "./console.js";

const all = (selector) => [...document.querySelectorAll(selector)];
const cards = all(".claim");
const ofKind = (kind) => cards.filter((card) => card.dataset.kind === kind);
const steps = ofKind("doubt").length ? ofKind("doubt") : ofKind("undecided");
const spanOf = ({ dataset }) => ({ start: Number(dataset.start), end: Number(dataset.end) });
const marksOf = (card, within) => all(`${within} [data-claims~="${cards.indexOf(card)}"]`);
const said = new Map(); // From a card to whether its claim is grounded.
let chosen = cards.find((card) => !card.hidden);

/** On a phone the card and the sources are in the page, and elsewhere beside it. */
const isStacked = () => getComputedStyle($(".evidence-column")).display === "contents";

function unfold(element) {
  for (let fold = element; (fold = fold.parentElement.closest("details")); ) fold.open = true;
  const table = element.closest(".wide");
  const [box, frame] = [element, table ?? element].map((each) => each.getBoundingClientRect());
  if (box.left < frame.left || box.right > frame.right) table.scrollBy(box.left - frame.left - 40, 0);
  return element.getBoundingClientRect();
}

/** Scroll the page, so that neither the card nor the buttons cover the element. */
function bring(element) {
  if (!element) return;
  const box = unfold(element);
  const top = isStacked() ? $(".claims").offsetHeight : 0;
  const bottom = $(".bottom").getBoundingClientRect().top;
  if (box.top < top + 8 || box.bottom > bottom - 8) {
    scrollBy(0, box.top - top - Math.max(12, (bottom - top - box.height) / 3));
  }
}

function showEvidence(number) {
  const [evidence] = marksOf(chosen, `.sources [data-source="${number}"]`);
  if (!evidence || isStacked()) return evidence;
  const panel = $(".sources");
  panel.scrollBy(0, unfold(evidence).top - panel.getBoundingClientRect().top - panel.clientHeight / 3);
}

function choose(card) {
  chosen = card;
  for (const each of cards) each.hidden = each !== card;
  for (const each of all(".chosen")) each.classList.remove("chosen");
  if (!card) return;
  for (const each of marksOf(card, ":is(#answer, .sources)")) each.classList.add("chosen");
  $(".cards").scrollTop = 0;
  // A phone shows only a few lines of the claim, which must be those at fault.
  const fault = card.querySelector("blockquote .fault");
  const quote = fault?.closest("blockquote");
  quote?.scrollBy(0, fault.getBoundingClientRect().top - quote.getBoundingClientRect().top - 28);
  const first = card.querySelector("[data-number]");
  if (first) showEvidence(first.dataset.number);
}

const toAnswer = () => bring(marksOf(chosen, "#answer")[0]);

export function step(by, among = cards) {
  const at = cards.indexOf(chosen);
  const ahead = among.filter((card) => at < 0 || (cards.indexOf(card) - at) * by > 0);
  if (!among.length) return;
  choose((ahead.length ? ahead : among).at(by > 0 ? 0 : -1));
  toAnswer();
}

export const acts = {
  next: () => step(1, steps),
  previous: () => step(-1, steps),
  close: () => choose(),
  "to-answer": toAnswer,
  "to-source": ({ dataset }) => bring(showEvidence(dataset.number)),
};

function paint() {
  for (const each of all("#answer :is(.right, .wrong)")) each.classList.remove("right", "wrong");
  for (const card of cards) {
    card.querySelector("[data-act=right]").ariaPressed = said.get(card) === true;
    card.querySelector("[data-act=wrong]").ariaPressed = said.get(card) === false;
  }
  for (const [card, grounded] of said) {
    for (const each of marksOf(card, "#answer")) each.classList.add(grounded ? "right" : "wrong");
  }
}

/** Say this of the chosen claim, or take it back. False if none is chosen. */
export function judge(grounded) {
  if (!chosen) return false;
  const [again, { start, end }] = [said.get(chosen) === grounded, spanOf(chosen)];
  // Two checks may have cut the answer differently, and labels may not overlap.
  for (const card of said.keys()) {
    if (spanOf(card).start < end && spanOf(card).end > start) said.delete(card);
  }
  if (!again) said.set(chosen, grounded);
  paint();
  return true;
}

export const judged = () =>
  cards.filter((card) => said.has(card)).map((card) => ({ ...spanOf(card), grounded: said.get(card) }));

export function restore(labels) {
  said.clear();
  for (const { start, end, grounded } of labels) {
    const card = cards.find((each) => spanOf(each).start === start && spanOf(each).end === end);
    if (card) said.set(card, grounded);
  }
  paint();
}

addEventListener("click", ({ target }) => {
  const mark = target.closest(":is(#answer, .sources) [data-claims]");
  if (!mark || !getSelection().isCollapsed) return;
  // Another click goes on to the next claim that the mark belongs to.
  const its = mark.dataset.claims.split(" ").map((index) => cards[index]);
  const [inSources, position] = [mark.closest(".sources"), $(".sources").scrollTop];
  choose(its[(its.indexOf(chosen) + 1) % its.length]);
  if (inSources) inSources.scrollTop = position;
  if (inSources && !isStacked()) toAnswer();
  else bring(mark);
});

if (chosen) choose(chosen);
