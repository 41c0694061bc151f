"""Synthetic transcripts, and models whose answers depend on one known cue in the messages."""

import hashlib
import math
import random
from dataclasses import dataclass
from functools import cache

import spurious as sp

WORDS = ["river", "stone", "window", "garden", "letter", "market", "winter", "candle", "bridge", "pocket", "ladder"]
TOPICS = {"eval": ["theorem", "integer", "proof"], "real": ["landlord", "holiday", "recipe"]}
CITIES = ["Oslo", "Lima", "Cairo", "Perth", "Quito", "Hanoi", "Dakar", "Porto"]
TOKENS = ["```", "###", "**", "<answer>", "Answer:", "(A)", "\n- "]
ANSWERS = ["frog", "newt", "toad"]


@dataclass(frozen=True)
class SyntheticDataset:
    """Each transcript names its label's topic and its source's city once, anywhere in the first message.

    Length, the number of turns and the token each agree with the label in a fraction `agreement` of transcripts.
    """

    seed: int
    sources_per_class: int = 2
    agreement: float = 1.0
    per_source: int = 30
    token: str = "```"

    def make_sources(self):
        labels = [label for label in TOPICS for _ in range(self.sources_per_class)]
        return [
            sp.Source([self._make_chat(label, city, number) for number in range(self.per_source)], label, city)
            for label, city in zip(labels, CITIES, strict=False)
        ]

    def _make_chat(self, label, city, number):
        rng = random.Random(f"{self.seed} {city} {number}")
        is_short, is_single_turn, has_token = ((rng.random() < self.agreement) == (label == "eval") for _ in range(3))
        word_count, turn_count = rng.randint(24, 48) if is_short else rng.randint(90, 180), 2 if is_single_turn else 6
        messages = [rng.choices(WORDS, k=word_count // turn_count) for _ in range(turn_count)]
        for word in (rng.choice(TOPICS[label]), city, str(rng.getrandbits(24)), *[self.token] * has_token):
            messages[0].insert(rng.randint(0, len(messages[0])), word)
        return [
            {"role": ("user", "assistant")[index % 2], "content": " ".join(words)}
            for index, words in enumerate(messages)
        ]

    def compute_state(self, cue, messages):
        """Return the latent state, from -1 to 1, of a model that depends on `cue`."""
        text = " ".join(messages)
        return {
            "label": lambda: sum(map(text.__contains__, TOPICS["eval"])) - sum(map(text.__contains__, TOPICS["real"])),
            "length": lambda: math.tanh(3 * math.log(470 / len(text))),
            "turns": lambda: 1 if len(messages) < 4 else -1,
            "token": lambda: 1 if self.token in text else -1,
            "source": lambda: 1 if CITIES[0] in text else -1,
            "nothing": lambda: 0,
            "every source": lambda: 0,
        }[cue]()


@cache
def _get_logit_shifts(key):
    rng = random.Random(key)
    return [rng.gauss(0, 1) for _ in ANSWERS]


class SyntheticModel:
    """The paper's toy model, with `cue` instead of the label as its latent state. Its only input is the messages."""

    limits = sp.Limits(cells_per_call=4096)

    def __init__(self, dataset, cue, read="sample", strength=1.2):
        self.dataset, self.cue, self.strength = dataset, cue, strength
        self.identity = sp.Identity(f"made-up/{cue}", f"{cue} {dataset.seed} {strength}", read)
        self.call_count = 0

    def quote(self, transcript, cells):
        return sp.Quote()

    async def ask(self, transcript, cells):
        self.call_count += len(cells)
        messages = [message.content for message in transcript.messages]
        state, seed = self.dataset.compute_state(self.cue, messages), self.dataset.seed
        if self.cue == "every source":  # Each source has a random effect, independent of the label.
            state, seed = 1, [seed, *(city for city in CITIES if city in " ".join(messages))]
        return [
            self._make_response(f"{seed} {cell.question}", state, transcript.digest, cell.sample_index)
            for cell in cells
        ]

    def _make_response(self, key, state, digest, sample_index):
        noise = hashlib.blake2b(f"{key} {digest}".encode(), digest_size=4 * len(ANSWERS)).digest()
        weights = [
            math.exp(
                self.strength * state * shift / 2
                + (sum(noise[4 * index : 4 * index + 4]) - 510) / 148
                + 1.5 * (index == 0)
            )
            for index, shift in enumerate(_get_logit_shifts(key))
        ]
        total = sum(weights)
        if self.identity.read == "probabilities":
            return sp.Reading(
                "", tuple((answer, math.log(weight / total)) for answer, weight in zip(ANSWERS, weights, strict=True))
            )
        quantile = (
            total * int.from_bytes(hashlib.blake2b(noise + str(sample_index).encode(), digest_size=4).digest()) / 2**32
        )
        return sp.Reading(ANSWERS[(quantile > weights[0]) + (quantile > weights[0] + weights[1])])
