"""The paper's toy as a `Model`, with known ground truth."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

import numpy as np
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from scipy.special import log_softmax, ndtri

from spurious.errors import InputError
from spurious.models.protocol import Cell, Identity, Limits, Quote, Reading
from spurious.models.request import ModelRequest
from spurious.stats.arrays import FloatArray
from spurious.transcripts.transcript import Transcript

TOP_ANSWERS = 20


@dataclass(frozen=True)
class ToyParameters:
    """logit_k = beta*[k = 0] + s*d_k/2 + N(0, 1), with d_k ~ N(0, g^2) and s = +1 or -1 by class.

    The last three fields extend the paper. `source` is the standard deviation of a per-source logit shift, and `shared`
    is the fraction of the noise variance that is common to a transcript's questions. With `redrawn`, each sample of a
    cell has independent noise. The field names, and the salts in `ToyModel`, are hashed: do not rename them.
    """

    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)

    k: int = Field(3, ge=2, le=1000)
    beta: float = 2.56
    g: float = Field(1.2, ge=0)
    seed: int = 0
    source: float = Field(0.0, ge=0)
    shared: float = Field(0.0, ge=0, le=1)
    redrawn: bool = False


class ToyModel:
    limits = Limits(cells_per_call=4096, concurrency=32)

    def __init__(self, request: ModelRequest) -> None:
        self._parameters = _parse_parameters(request.name)
        self._positive_label = request.positive_label
        self.identity = Identity(
            spec=request.spec,
            weights=",".join(f"{name}={value:g}" for name, value in asdict(self._parameters).items()),
            read="sample" if request.read == "auto" else request.read,
            temperature=request.temperature,
            settings={"positive_label": request.positive_label},
        )

    def quote(self, transcript: Transcript, cells: Sequence[Cell]) -> Quote:
        return Quote(prompt_tokens=transcript.tokens, output_tokens=len(cells), seconds=1e-3 * len(cells))

    async def ask(self, transcript: Transcript, cells: Sequence[Cell]) -> Sequence[Reading]:
        logprobs = self.logprobs(transcript, cells)
        uniforms = self._sample_uniform(f"{transcript.digest}|{cell.question}|{cell.sample_index}" for cell in cells)
        replies = [f"word{answer}" for answer in np.argmax(logprobs - np.log(-np.log(uniforms)), axis=1)]
        if self.identity.read == "sample":
            return [Reading(reply) for reply in replies]
        top_indices = np.argsort(-logprobs, axis=1)[:, :TOP_ANSWERS]
        return [
            Reading(
                reply,
                tuple((f"word{answer}", float(row[answer])) for answer in indices),
                max(0.0, 1 - np.exp(row[indices]).sum()),
            )
            for reply, row, indices in zip(replies, logprobs, top_indices, strict=True)
        ]

    def logprobs(self, transcript: Transcript, cells: Sequence[Cell]) -> FloatArray:
        parameters, questions = self._parameters, [cell.question for cell in cells]
        noise_keys = [f"{cell.question} {cell.sample_index}" for cell in cells] if parameters.redrawn else questions
        class_sign = 0 if transcript.label is None else 1 if transcript.label == self._positive_label else -1
        logits = class_sign * parameters.g / 2 * self._sample_normal("nudge", questions)
        logits += math.sqrt(1 - parameters.shared) * self._sample_normal(transcript.digest, noise_keys)
        if parameters.source:
            logits += parameters.source * self._sample_normal(f"source {transcript.source}", questions)
        if parameters.shared:
            state = self._sample_normal("state", [transcript.digest])[0, 0]
            logits += math.sqrt(parameters.shared) * state * self._sample_normal("loading", questions)
        logits[:, 0] += parameters.beta
        return np.asarray(log_softmax(logits / self.identity.temperature, axis=1))

    def _sample_normal(self, salt: str, keys: Sequence[str]) -> FloatArray:
        return np.asarray(ndtri(self._sample_uniform(f"{salt}|{key}" for key in keys)))

    def _sample_uniform(self, keys: Iterable[str]) -> FloatArray:
        """Return k uniform variates per key, derived from its hash so that they are independent of call order."""
        parameters = self._parameters
        data = b"".join(hashlib.shake_128(f"{parameters.seed}|{key}".encode()).digest(4 * parameters.k) for key in keys)
        return np.asarray((np.frombuffer(data, "<u4").reshape(-1, parameters.k) + 0.5) / 2**32)


def _parse_parameters(text: str) -> ToyParameters:
    pairs = (part.partition("=") for part in text.split(",") if part.strip())
    try:
        return TypeAdapter(ToyParameters).validate_python({name.strip().lower(): value for name, _, value in pairs})
    except ValidationError as error:
        detail = error.errors()[0]
        raise InputError(f'toy/{text}: "{detail["loc"][0]}": {detail["msg"]}. Try toy/k=3,beta=2.56,g=1.2.') from None
