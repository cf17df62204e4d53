"""The texts that the judge's tests share."""

from rag_guard import Exchange, Passage

QUESTION = "How long do I have to return an item?"
RETURNS = "Items can be returned within 30 days of delivery."
REFUNDS = "Refunds reach your card in 5 working days."
# An answer that repeats a whole sentence would need no call.
PASSAGES = [
    f"Shipping is free in Norway. Card {REFUNDS.lower()}",
    f"Keep the receipt. Unworn {RETURNS.lower()}",
]
WRONG = "Items can be returned within 60 days of delivery."
INVENTED = "Every parcel includes a complimentary chocolate giraffe."
JUDGE = "openai:judge"


def check(guard, answer=RETURNS, contexts=PASSAGES, question=QUESTION, **options):
    return guard.check(question=question, answer=answer, contexts=contexts, **options)


def exchange(answer=RETURNS, passages=PASSAGES, question=QUESTION, **fields):
    contexts = tuple(Passage(text=text) for text in passages)
    return Exchange(question=question, answer=answer, contexts=contexts, **fields)


def quoted(claim, passages=PASSAGES):
    return [passages[each.passage][each.start : each.end] for each in claim.evidence]
