"""One model's stored responses: which queries are cached, and how many are uncached."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from spurious.errors import InputError
from spurious.inference.estimate import QueryCount
from spurious.inference.store import Store, open_store
from spurious.models.protocol import Cell, Identity, Model, Reading, get_presumed_identity
from spurious.transcripts.transcript import Transcript

Query = tuple[Transcript, Sequence[Cell]]
QueryBatch = Sequence[Query]


@dataclass(frozen=True)
class ResponseCache:
    """`fetch` computes the uncached queries of a batch. The default computes nothing, which suits estimates."""

    store: Store
    identity: Identity
    fetch: Callable[[QueryBatch], None] = lambda queries: None

    @classmethod
    def for_model(cls, store: Store, model: Model) -> Self:
        """Return an offline view, without loading a local model's weights."""
        stored, presumed = store.get_setting("model", Identity), get_presumed_identity(model)
        return cls(store, stored if stored and stored.weights == presumed.weights else presumed)

    def get_query_costs(self, transcript: Transcript) -> dict[Cell, float | None]:
        return self.store.get_query_costs(self.identity.key, self.get_key(transcript))

    def load_responses(self, transcript: Transcript, cells: Iterable[Cell]) -> Iterator[tuple[Cell, Reading]]:
        return self.store.load_responses(self.identity.key, self.get_key(transcript), cells)

    def save_responses(self, transcript: Transcript, responses: Iterable[tuple[Cell, Reading]]) -> None:
        self.store.save_responses(self.identity.key, self.get_key(transcript), responses)

    def count_uncached(self, queries: Iterable[Query]) -> Iterator[QueryCount]:
        """Count the cells of each query that a run would send. A retryable failure is not cached."""
        for transcript, cells in queries:
            costs = self.get_query_costs(transcript)
            count = sum(costs.get(cell) is None for cell in set(cells))
            yield QueryCount(transcript, count, count)

    def subtract_cached(self, counts: Iterable[QueryCount], questions: Set[str]) -> Iterator[QueryCount]:
        """Reduce each of `counts` by its cached cells of `questions`, for work whose cells are not known in advance."""
        for count in counts:
            costs = [
                cost for cell, cost in self.get_query_costs(count.transcript).items() if cell.question in questions
            ]
            failed_count = costs.count(None)
            cached_count = len(costs) - failed_count
            expected, maximum = count.expected - cached_count, count.maximum - cached_count
            yield QueryCount(count.transcript, max(expected, failed_count), max(maximum, failed_count))

    def get_key(self, transcript: Transcript) -> str:
        """The toy is the one model whose responses depend on more than the messages."""
        if self.identity.spec.startswith("toy/"):
            return f"{transcript.digest} {transcript.label} {transcript.source}"
        return transcript.digest


def merge_queries(queries: Iterable[Query]) -> QueryBatch:
    """Return each transcript once with all its cells, so that its prefix is paid for once."""
    cells_by_transcript: dict[Transcript, set[Cell]] = {}
    for transcript, cells in queries:
        cells_by_transcript.setdefault(transcript, set()).update(cells)
    return [(transcript, sorted(cells)) for transcript, cells in cells_by_transcript.items() if cells]


def load_identity(directory: Path) -> Identity | None:
    with open_store(directory, read_only=True) as store:
        return store.get_setting("model", Identity)


def require_same_model(directory: Path, stored: Identity | None, model: Model) -> None:
    if stored is not None and stored.key != model.identity.key:
        raise InputError(
            f"{directory} was made with {stored.describe_difference(model.identity)}. Choose another --out."
        )
