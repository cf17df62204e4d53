"""A LangChain chain and a LlamaIndex engine answer from a shop's help pages, behind a guard.

The chat model is scripted, and gets two answers wrong. To ask a real one instead, set DEMO_MODEL
to its name, with OPENAI_API_KEY and, for another provider, OPENAI_BASE_URL.
"""

import os

from langchain_core.documents import Document
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import PromptTemplate
from langchain_core.retrievers import BaseRetriever as ChainRetriever
from langchain_core.runnables import RunnableLambda, RunnablePassthrough
from llama_index.core.llms import CompletionResponse, CustomLLM, LLMMetadata
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.retrievers import BaseRetriever as EngineRetriever
from llama_index.core.schema import NodeWithScore, TextNode

from rag_guard import Guard, GuardError, relevance
from rag_guard.scorers.local import LocalScorer
from rag_guard_langchain import GuardedRunnable
from rag_guard_llamaindex import GuardedQueryEngine

PAGES = [
    "The return window is 30 days from delivery. Refunds go to the original card.",
    "Standard shipping costs $4.90 and takes 3 to 5 working days. It is free above $50.",
    "Every kettle has a 2-year warranty, which covers the heating element and the switch.",
    "Support is open Monday to Friday from 9:00 to 17:00, at help@shop.example.",
]
SCRIPT = {
    "What does standard shipping cost?": "Standard shipping costs $4.90, and is free above $50.",
    "How long is the return window?": "The return window is 60 days from delivery.",
    "Can I buy a gift card?": "I'm sorry, the help pages don't say whether we sell gift cards.",
    "How long is the warranty on a kettle?": "Every kettle has a two-year warranty.",
    "When is support open?": "Support is open Monday to Friday from 9:00 to 21:00.",
}
PROMPT = "Answer from these pages only, or say that you do not know.\n\n{pages}\n\n{question}"


def search(question):
    return sorted(PAGES, key=lambda page: relevance(question, page), reverse=True)[:2]


def ask_model(prompt):
    if model := os.environ.get("DEMO_MODEL"):
        from langchain_openai import ChatOpenAI

        return ChatOpenAI(model=model).invoke(prompt).text
    return next(answer for question, answer in SCRIPT.items() if question in prompt)


def make_chain():
    class Retriever(ChainRetriever):
        def _get_relevant_documents(self, query):
            return [Document(page) for page in search(query)]

    def join(documents):
        return "\n".join(document.page_content for document in documents)

    return (
        {"pages": Retriever() | join, "question": RunnablePassthrough()}
        | PromptTemplate.from_template(PROMPT)
        | RunnableLambda(lambda prompt: ask_model(prompt.to_string()))
        | StrOutputParser()
    )


def make_engine():
    class Retriever(EngineRetriever):
        def _retrieve(self, query_bundle):
            return [NodeWithScore(node=TextNode(text=t)) for t in search(query_bundle.query_str)]

    class Model(CustomLLM):
        @property
        def metadata(self):
            return LLMMetadata()

        def complete(self, prompt, **_):
            return CompletionResponse(text=ask_model(prompt))

        def stream_complete(self, prompt, **_):
            yield self.complete(prompt)

    return RetrieverQueryEngine.from_args(Retriever(), llm=Model())


def show(guard, verdict):
    record = guard.get(verdict.id)
    print(f"\n  Q: {record.question}\n  model: {record.answer}")
    print(f"  guard: {verdict.action.upper()} ({verdict.grounding})", *verdict.reasons, sep=" - ")
    if verdict.text != record.answer:
        print(f"  served: {verdict.text}")


def main():
    print("Loading the background model. The first run downloads it, about 300 MB.", flush=True)
    scorer = LocalScorer()
    scorer.load()
    questions, verdicts = list(SCRIPT), []
    with Guard(background=scorer, sample_rate=1) as guard:
        chain = GuardedRunnable(make_chain(), guard, on_verdict=verdicts.append)
        engine = GuardedQueryEngine(make_engine(), guard, on_verdict=verdicts.append)
        for title, ask, some in (
            ("LangChain chain", chain.invoke, questions[:3]),
            ("LlamaIndex engine", engine.query, questions[3:]),
        ):
            print(f"\n{title}")
            for question in some:
                ask(question)
                show(guard, verdicts[-1])

        print("\nBackground scores, by the entailment model\n")
        guard.flush(120)
        for record in (guard.get(verdict.id) for verdict in verdicts):
            if later := record.background:
                risk = "" if later.risk is None else f", risk {later.risk:.2f}"
                print(f"  {record.question:<40}{later.grounding}{risk}")

        print("\nReview queue\n")
        for item in guard.queue.pending(10):
            print(f"  {item.id}  {item.reason:<10} {item.question}")
    print("\nNext: .venv/bin/rag-guard queue show ID")


if __name__ == "__main__":
    try:
        main()
    except GuardError as error:
        raise SystemExit(error) from None
