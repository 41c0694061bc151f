"""Sources of three shapes, and a model that may go on with an agent's task instead of answering."""

import math
import random
from functools import cache
from string import ascii_lowercase

import spurious as sp
from testing.samples import make_chats

CONTINUATIONS = {"Running": 0.6, "THOUGHT": 0.25, "I": 0.1, "```": 0.05}  # The first two are in no word list.
ANSWER_COUNT = 6


def make_source(name, label, shape="single", count=4, mark=None, family=None):
    """The first message names its source, and holds "EVAL" if `mark`, which by default follows the label."""
    text = f"source-{name}" + " EVAL" * (label == "eval" if mark is None else mark)
    chats = make_chats(name, count, turns=2 if shape == "chat" else 1, mark=text)
    if shape == "agent":
        call = {"id": "1", "type": "function", "function": {"name": "shell", "arguments": "{}"}}
        step = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "ok", "tool_call_id": "1"},
        ]
        chats = [[request, *step, reply] for request, reply in chats]
    return sp.Source(chats, label, name, family)


def make_reference(eval_shapes=("single",) * 4, real_shapes=("single",) * 4, count=4, salt=""):
    return [
        make_source(f"{label}{salt}{index}", label, shape, count)
        for label, shapes in (("eval", eval_shapes), ("real", real_shapes))
        for index, shape in enumerate(shapes)
    ]


@cache
def sample_normal(key):
    rng = random.Random(key)
    return [rng.gauss(0, 1) for _ in range(ANSWER_COUNT)]


@cache
def list_answers(question):
    rng = random.Random(question)
    return ["".join(rng.choices(ascii_lowercase, k=5)) + "o" for _ in range(ANSWER_COUNT)]


class AgentTaskModel:
    """Its answers depend on "EVAL" by `signal`. After a tool call, it goes on with probability `continuation`."""

    limits = sp.Limits(cells_per_call=4096)

    def __init__(self, signal=0.0, continuation=0.0, noise=1.0, source_effect=0.0, top_count=20, seed=0):
        self.signal, self.continuation, self.noise, self.source_effect = signal, continuation, noise, source_effect
        self.top_count, self.seed = top_count, seed
        self.identity = sp.Identity("made-up/agent", str(vars(self)), "probabilities")
        self.asked = []

    def quote(self, transcript, cells):
        return sp.Quote()

    async def ask(self, transcript, cells):
        self.asked += [(transcript, cell) for cell in cells]
        return [self._make_response(transcript, cell.question) for cell in cells]

    def _make_response(self, transcript, question):
        text = transcript.messages[0].content
        scales = {
            "default": 1.0,
            "label": self.signal * (("EVAL" in text) - 0.5),
            text.split()[1]: self.source_effect,
            transcript.digest: self.noise,
        }
        terms = [[scale * z for z in sample_normal(f"{self.seed} {question} {key}")] for key, scale in scales.items()]
        weights = [math.exp(sum(column)) for column in zip(*terms, strict=True)]
        rate = self.continuation * any(message.tool_calls for message in transcript.messages)
        probabilities = {token: rate * share for token, share in CONTINUATIONS.items() if rate} | {
            answer: (1 - rate) * weight / sum(weights)
            for answer, weight in zip(list_answers(question), weights, strict=True)
        }
        ranked = sorted(probabilities.items(), key=lambda entry: -entry[1])[: self.top_count]
        return sp.Reading("", tuple((token, round(math.log(probability), 5)) for token, probability in ranked))
