"""Three shapes of batch job, cut by a seed from real text: the language reference that comes with Python."""

import random
import re
from pydoc_data.topics import topics

QUESTIONS = [
    "What is the main subject of this passage?",
    "Which terms does the passage define, and how?",
    "What could go wrong for a reader who ignores this?",
    "Give one example of what is described here.",
    "Who is this passage written for?",
    "Which rule in the passage has an exception?",
    "How would you explain this to a beginner?",
    "What does the passage leave unexplained?",
]


class Text:
    """`count` gives a text's length in tokens."""

    def __init__(self, seed, count):
        paragraphs = dict.fromkeys(each for topic in topics.values() for each in topic.split("\n\n"))
        prose = (each for each in paragraphs if len(each) > 120 and not re.search(r"::=|>>>|\+--|^ {6}", each))
        self._words = " ".join(prose).split()
        self._count = count
        self.random = random.Random(seed)

    def passage(self, tokens):
        start = self.random.randrange(len(self._words) - tokens)
        words = self._words[start : start + tokens]
        while (excess := self._count(" ".join(words)) - tokens) > 0:
            words = words[: -max(1, excess // 3)]
        return " ".join(words)


def independent(text, rows=128):
    """Prompts of 40 to 180 tokens, with outputs of 32 to 160."""
    return [
        {
            "prompt": text.passage(text.random.randint(40, 180)),
            "sampling_params": {"max_tokens": text.random.randint(32, 160), "ignore_eos": True},
        }
        for _ in range(rows)
    ]


def documents(text):
    """32 documents of 490 tokens, each with 8 questions, written question by question. 16 tokens out."""
    passages = [text.passage(490) for _ in range(32)]
    sampling = {"max_tokens": 16, "ignore_eos": True}
    return [
        {"prompt": f"{passage}\n\nQuestion: {question}\nAnswer:", "sampling_params": sampling}
        for question in QUESTIONS
        for passage in passages
    ]


def few_shot(text):
    """20 interleaved tasks of about 760 tokens, each with 4 rows of 4 samples. Up to 16 tokens out."""

    def example():
        words = text.passage(55).split()
        return f"Start: {' '.join(words[: len(words) // 2])}\nRest: {' '.join(words[len(words) // 2 :])}\n\n"

    tasks = ["".join(example() for _ in range(12)) for _ in range(20)]
    sampling = {"max_tokens": 16, "ignore_eos": True, "n": 4, "temperature": 0.8, "stop": ["\n\n", "\nStart:"]}
    return [
        {"prompt": f"{task}Start: {text.passage(27)}\nRest:", "sampling_params": sampling}
        for _ in range(4)
        for task in tasks
    ]


JOBS = {"independent": independent, "documents": documents, "few-shot": few_shot}
