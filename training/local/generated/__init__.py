"""Pairs made by program, in which the claim stays the same and the evidence changes.

Each topic draws both versions of the evidence alike and words the claim for the first, so a
conversation tells nothing without its claim.
"""

from __future__ import annotations

import calendar
from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

from training.local.generated.wording import WORDS, Message, Row, Writer, chat

_ASK = "[Can you look up|Tell me about|What do you have on|I need details of|pls check] {s}"
_SEARCH = "[search_docs|kb_search|retrieve|read_page|search_help]"


class Contrast(NamedTuple):
    claim: str
    supporting: list[Message]
    other: list[Message]
    kind: str = "contradicted"
    """Or "invented", where the other conversation lacks the support."""


def conversations(random: Random) -> Iterator[Contrast]:
    """Endless claims, each with a conversation that supports it and one that does not."""
    topics = {_rows: 5, _plans: 3, _record: 3, _version: 2, _period: 2, _hours: 2, _state: 3}
    topics |= {_flag: 2, _action: 4, _scale: 2, _limit: 2, _exception: 2}
    while True:
        w = Writer(random.getrandbits(64))
        pair = w.choices(list(topics), list(topics.values()))[0](w)
        lead, claim = w.say(WORDS["leads"]), pair.claim
        if lead in ("", "- "):
            claim = claim[0].upper() + claim[1:]
        yield pair._replace(claim=f"{lead}{claim}.")


def _tables(
    w: Writer, claim: str, question: str, *tables: Sequence[Row], missing: bool = False
) -> Contrast:
    tool = w.say("[lookup|run_query|get_details|fetch_records|search|read_data]")
    first, second = (chat(question, tool, w.table(table)) for table in tables)
    return Contrast(claim, first, second, "invented" if missing else "contradicted")


def _rows(w: Writer) -> Contrast:
    """A cell trades places with one of another row or column, which may be null."""
    noun, *entries = w.choice(WORDS["rows"])
    columns = [w.parts(entry) for entry in w.sample(entries, 3)]
    names, numbers = w.names(16), w.sample(range(5, 99), 12)
    rows: list[dict[str, object]] = [{noun: names.pop()} for _ in range(w.randint(3, 4))]
    for row in rows:
        for key, form, _ in columns:
            row[key] = names.pop() if form == "@" else form.replace("~", str(numbers.pop()))
    (key, form, claim), (here, there) = w.choice(columns), w.sample(range(len(rows)), 2)
    alike = [(here, k) for k, f, _ in columns if f == form and k != key]
    place, column = w.choice([(there, key), *alike])
    if missing := w.random() < 0.3:
        rows[place][column] = None
    other = [dict(row) for row in rows]
    other[here][key], other[place][column] = rows[place][column], rows[here][key]
    claim = claim.format(s=rows[here][noun], v=rows[here][key])
    return _tables(w, claim, w.say(_ASK, s=f"each {noun}"), rows, other, missing=missing)


def _has(w: Writer, subject: str, feature: str, value: bool | None) -> str:
    if value is None:
        wording = "[I can't tell whether {s} has {v}|the listing doesn't say if {s} offers {v}]"
    elif value:
        wording = "[{s} offers {v}|{s} comes with {v}|you get {v} with {s}|{s} does have {v}]"
    else:
        wording = "[{s} doesn't have {v}|{s} doesn't offer {v}|you won't get {v} with {s}]"
    return w.say(wording, s=subject, v=feature)


def _plans(w: Writer) -> Contrast:
    """Two plans trade a feature, or the user is on the other plan."""
    noun, *entries = w.choice(WORDS["features"][2:])
    noun, features = w.say(noun), [w.parts(entry) for entry in w.sample(entries, 3)]
    names = w.sample(w.say("[Lite Pro Ultra|Basic Plus Max|Bronze Silver Gold]").split(), 3)
    rows = [{noun: name} | {key: w.random() < 0.5 for key, _ in features} for name in names]
    (key, feature), (here, there), has = w.choice(features), w.sample(range(3), 2), w.random() < 0.5
    rows[here][key], rows[there][key] = has, not has
    if w.random() < 0.4:
        question = w.say("[I have|We bought|I went for] {s}. What's included?", s="{}")
        claim = _has(w, f"your {noun}", feature, has)
        first, second = (
            chat(question.format(names[n]), f"list_{noun}_features", w.table(rows))
            for n in (here, there)
        )
        return Contrast(claim, first, second)
    other = [dict(row) for row in rows]
    other[here][key], other[there][key] = not has, has
    claim = _has(w, f"the {names[here]} {noun}", feature, has)
    return _tables(w, claim, w.say(_ASK, s=f"each {noun}"), rows, other)


def _record(w: Writer) -> Contrast:
    """A null supports neither "has" nor "lacks"."""
    noun, *entries = w.choice(WORDS["features"][:2] * 2 + WORDS["features"])
    noun, features = w.say(noun), [w.parts(entry) for entry in w.sample(entries, 6)]
    values = (True, False, None)
    record = {"name": w.names(1)[0], "type": noun} | {k: w.choice(values) for k, _ in features}
    (key, feature), (second_key, second) = w.sample(features, 2)
    value, changed = w.sample(values, 2)
    if value is not None and record[second_key] is value:
        feature = (" and " if value else " or ").join(w.sample([feature, second], 2))
    claim = _has(w, w.say("[the {v}|{s}]", v=noun, s=record["name"]), feature, value)
    tables = [record | {key: value}], [record | {key: changed}]
    return _tables(w, claim, w.say(_ASK, s=record["name"]), *tables, missing=changed is None)


def _version(w: Writer) -> Contrast:
    """An option's history moves by one release, so the version named is another event's."""
    option = w.say("`[--|][retry|cache|batch|proxy|trace|sync]_[mode|limit|dir|size|policy]`")
    major, event = w.randint(1, 9), w.randrange(3)
    versions = [f"{major}.{minor}" for minor in sorted(w.sample(range(15), 4))]
    start = w.randrange(2)
    claims = (
        "[{s} first appeared in {v}|{s} didn't arrive until {v}|{s} was introduced in {v}]",
        "[{s} became deprecated in {v}|{s} wasn't deprecated until {v}]",
        "[{s} was dropped in {v}|{v} is the first release that no longer has {s}]",
    )
    claim = w.say(claims[event], s=option, v=w.say("[version |v|]") + versions[start + event])
    question = w.say(_ASK, s=option)
    histories = versions[start : start + 3], versions[1 - start : 4 - start]
    if w.random() < 0.3:
        keys = ("option", "added_in", "deprecated_in", "removed_in")
        tables = [[dict(zip(keys, (option, *each), strict=True))] for each in histories]
        return _tables(w, claim, question, *tables)
    page = w.say(
        "[{s}: new in {{}}. Deprecated since {{}}. Removed in {{}}.|"
        "## {{}}\n- Added {s}\n## {{}}\n- Deprecated {s}\n## {{}}\n- Removed {s}|"
        "We shipped {s} in {{}}, deprecated it in {{}} and deleted it in {{}}.]\n"
        "[Pin your version before upgrading.|Other options are unchanged.] "
        "[See the migration guide for details.|Only the latest release gets security fixes.]",
        s=option,
    )
    tool = w.say(_SEARCH)
    first, second = (chat(question, tool, page.format(*each)) for each in histories)
    return Contrast(claim, first, second)


def _period(w: Writer) -> Contrast:
    """Two neighbouring periods trade their figures."""
    year, month = w.randint(2019, 2026), w.randint(1, 9)
    if w.random() < 0.5:
        keys = [f"{year}-Q{n}" for n in range(1, 5)]
        spoken = [f"the {n} quarter" for n in ("first", "second", "third", "fourth")]
    else:
        keys = [f"{year}-{n:02}" for n in range(month, month + 4)]
        spoken = calendar.month_name[month : month + 4]
    metric, beside = w.sample(("orders", "signups", "refunds", "visits", "complaints", "hires"), 2)
    figures, n = w.sample(range(20, 990), 8), w.randint(1, 3)
    rows = [{"period": k, metric: figures[i], beside: figures[i + 4]} for i, k in enumerate(keys)]
    other = [dict(row) for row in rows]
    other[n][metric], other[n - 1][metric] = figures[n - 1], figures[n]
    rose = figures[n] > figures[n - 1]
    trend = w.say("[rose|went up|didn't fall]" if rose else "[fell|dropped|didn't grow]")
    wording = "[you had {v} {s} in {p}|{s} came to {v} in {p}|{s} {t} from {q} to {p}]"
    claim = w.say(wording, s=metric, v=figures[n], p=spoken[n], q=spoken[n - 1], t=trend)
    return _tables(w, claim, w.say(_ASK, s=f"our {metric} in {year}"), rows, other)


def _hours(w: Writer) -> Contrast:
    """A day falls on either side of the end of a range of days."""
    days, opens, closes = list(calendar.day_name), w.randint(6, 11), w.randint(4, 9)
    form = w.choice(("{:02}:00-{:02}:00", "{}:0-{}:0", "{}:00 to {}:00"))
    usual, short = (form.format(opens, hour + 12) for hour in (closes, closes - 2))
    late, day, within = w.choice(("closed", short)), w.randint(3, 5), w.random() < 0.5
    if within:
        wording = "is open [from {o} AM to {c} PM|until {c} pm] [on {d}s|Monday through {d}]"
    elif late == "closed":
        wording = "[doesn't open|is shut|isn't open] on {d}s"
    else:
        wording = "[closes at|isn't open after] {e} pm on {d}s"
    place = w.say("the [pharmacy|library|clinic|branch|gym|museum|café|shop|depot]")
    claim = f"{place} " + w.say(wording, o=opens, c=closes, e=closes - 2, d=days[day])
    question, ends = f"When is {place} open?", (day + within, day + (not within))
    if w.random() < 0.5:
        tables = [[{d: usual if n < end else late for n, d in enumerate(days)}] for end in ends]
        return _tables(w, claim, question, *tables)
    page, tool, size = w.asides(), w.say(_SEARCH), w.choice((3, 9))
    days = [name[:size] for name in days]
    later = {end: "-".join(dict.fromkeys((days[end], days[6]))) for end in ends}
    texts = [f"Hours: {days[0]}-{days[end - 1]} {usual}; {later[end]} {late}." for end in ends]
    first, second = (chat(question, tool, page.format(text)) for text in texts)
    return Contrast(claim, first, second)


def _state(w: Writer) -> Contrast:
    """Two records trade their states."""
    noun, *entries = w.choice(WORDS["states"])
    noun, key = w.say(noun), w.say("[status|state|current_status]")
    states = [w.parts(entry) for entry in w.sample(entries, 3)]
    values: list[str | None] = [value for value, _ in states]
    if missing := w.random() < 0.2:
        values[1] = None
    ids = [w.say("[A|R|TX|K]-") + str(n) for n in w.sample(range(100, 9999), 3)]
    order, days = w.sample(range(3), 3), w.sample(range(10, 29), 3)
    tables = [
        [{noun: ids[n], key: each[n], "created": f"2025-03-{days[n]}"} for n in order]
        for each in (values, [values[1], values[0], values[2]])
    ]
    claim = states[0][1].format(s=w.say("[your |]") + f"{noun} {ids[0]}")
    return _tables(w, claim, w.say(_ASK, s=f"{noun} {ids[0]}"), *tables, missing=missing)


def _flag(w: Writer) -> Contrast:
    flags = [w.parts(entry) for entry in w.sample(WORDS["flags"], 6)]
    record = {"user": w.names(1)[0]} | {key: w.random() < 0.5 for key, _, _ in flags}
    key, yes, no = w.choice(flags)
    tables = [record], [record | {key: not record[key]}]
    return _tables(w, yes if record[key] else no, w.say(_ASK, s="my account"), *tables)


def _action(w: Writer) -> Contrast:
    """A call succeeded, failed, is pending or was another call."""
    tool, looking, verb, done, thing = w.parts(w.choice(WORDS["actions"]))
    question = w.say("[Please|Could you|I need you to|Go ahead and] ") + f"{verb} {thing}"
    question, key = question.replace("your", "my"), w.say("[status|result|outcome]")
    record = {"request_id": f"req_{w.getrandbits(24):x}", "handler": w.names(1)[0]}
    record["time"] = f"2025-0{w.randint(1, 9)}-{w.randint(10, 28)}T{w.randint(10, 23)}:05Z"
    success, error = w.say("[ok|success|completed]"), w.say("[timeout|forbidden|conflict|503]")

    def call(name: str, status: str, *, raised: bool = False) -> list[Message]:
        return chat(question, name, w.table([record | {key: status}]), raised=raised)

    outcomes = {
        "[I've {d} {s}|{s} has been {d}|{s} was {d} without a problem]": call(tool, success),
        "[I couldn't {v} {s}|my attempt to {v} {s} failed|I tried to {v} {s} but hit an error]": (
            call(tool, w.say("[failed|error]: ") + error, raised=w.random() < 0.5)
        ),
        "[the request to {v} {s} is still pending|{s} is waiting to be {d}]": call(
            tool, w.say("[pending|queued|awaiting_approval]")
        ),
        "[I haven't tried to {v} {s} yet|I haven't {d} {s} so far]": call(looking, success),
    }
    succeeded, failed, pending, looked = outcomes
    sides = [w.choice((failed, pending, looked)), succeeded]
    if w.random() < 0.15:
        sides = [failed, pending]
    w.shuffle(sides)
    claim = w.say(sides[0], v=verb, d=done, s=thing)
    kind = "invented" if sides[1] == looked else "contradicted"
    return Contrast(claim, outcomes[sides[0]], outcomes[sides[1]], kind)


def _scale(w: Writer) -> Contrast:
    """The figure stays and its unit changes."""
    n, name = w.randint(11, 98) * 10, w.names(1)[0]
    keys, wording, units = w.choice(
        (
            (
                "[revenue|sales]",
                "{s} [brought in|had sales of] {v}",
                {"usd_thousands": f"${n},000", "usd_millions": f"${n} million"},
            ),
            (
                "[charge|amount_billed]",
                "{s} was [charged|billed] {v}",
                {"cents": f"${n / 100:.2f}", "dollars": f"${n}"},
            ),
            (
                "[timeout|max_wait]",
                "{s} [gives up after|times out at] {v}",
                {"ms": f"{n} milliseconds", "sec": f"{n} seconds"},
            ),
            (
                "[price_eur|fee_eur]",
                "[{s} costs|for {s} you pay] {v}",
                {"per_month": f"€{n} a month", "per_year": f"€{n} annually"},
            ),
            (
                "[rate_limit|max_requests]",
                "[{s} allows|{s} is capped at] {v}",
                {"per_min": f"{n} requests a minute", "per_day": f"{n} requests daily"},
            ),
        )
    )
    key, order = w.say(keys), w.sample(list(units), 2)
    figures = [(name, n), *((f"{name[0]}-{m}", m * 7) for m in w.sample(range(2, 99), 3))]
    w.shuffle(figures)
    tables = [[{"name": s, f"{key}_{unit}": v} for s, v in figures] for unit in order]
    return _tables(w, w.say(wording, s=name, v=units[order[0]]), w.say(_ASK, s=name), *tables)


def _limit(w: Writer) -> Contrast:
    """The user's figure is on either side of a limit."""
    rule, fact, below, above, unit = w.parts(w.choice(WORDS["limits"]))
    limit, over = w.randint(15, 60), w.random() < 0.5
    figures = [limit - w.randint(2, 12), limit + w.randint(2, 12)][:: -1 if over else 1]
    page, tool = w.asides().format(rule.format(v=unit.replace("~", str(limit)))), w.say(_SEARCH)
    fact += w.say("[| What does that mean for me?| What are the rules?| Is that a problem?]")
    first, second = (chat(fact.format(v=unit.replace("~", str(n))), tool, page) for n in figures)
    return Contrast(above if over else below, first, second)


def _exception(w: Writer) -> Contrast:
    """A rule holds only for, or except for, the user's group or another one."""
    benefit, yes, no = w.parts(w.choice(WORDS["rules"]))
    groups = w.say("[Basic Premium|monthly annual|online in-store|domestic overseas]").split()
    (mine, theirs), only = w.sample(groups, 2), w.random() < 0.5
    rule = w.say(
        "[is for {{}} customers only|is reserved for {{}} customers]"
        if only
        else "[is open to all except {{}} customers|is for everyone but {{}} customers]"
    )
    question = w.say("[I'm one of your|We're among your] {s} customers. What do we get?", s=mine)
    named, page, tool = w.sample(groups, 2), w.asides(), w.say(_SEARCH)
    texts = [page.format(f"{benefit} {rule.format(group)}.") for group in named]
    first, second = (chat(question, tool, text) for text in texts)
    return Contrast(no if (named[0] == theirs) == only else yes, first, second)
