import math
import random
import sqlite3
from contextlib import closing

import pytest

from spurious.errors import InputError
from spurious.inference.store import open_store
from spurious.models.protocol import Cell, Reading, Usage

CELLS = [Cell(f"Question {index}?") for index in range(6)]


def make_distributions(seed):
    """Tokens may repeat or be unsorted, as a model of the user's own may return them."""
    rng = random.Random(seed)
    tokens = ["", " frog", "\n", "\x00", '"', "蛙", "🐸", *map(str, range(400))]
    return [
        Reading(None, tuple((rng.choice(tokens), -rng.expovariate(0.1)) for _ in range(length)), rng.random())
        for length in rng.sample(range(1, 90), len(CELLS))
    ]


def save_responses(directory, *calls):
    with open_store(directory) as store:
        for call in calls:
            store.save_responses("model", "digest", call)
        store.commit()


def load_responses(directory, cells=CELLS):
    with open_store(directory, read_only=True) as store:
        return list(store.load_responses("model", "digest", cells))


def execute_script(directory, script):
    with closing(sqlite3.connect(directory / "run.sqlite")) as database:
        database.executescript(script)


@pytest.mark.parametrize("seed", range(10))
def test_distributions_load_in_the_requested_order_however_they_were_split_into_calls(tmp_path, seed):
    pairs = list(zip(CELLS, make_distributions(seed), strict=True))
    save_responses(tmp_path, pairs[:3], pairs[3:4], pairs[4:])
    requested = random.Random(seed).sample(CELLS, 4)
    loaded = load_responses(tmp_path, [Cell("Never asked?"), *requested])
    assert [cell for cell, _ in loaded] == requested
    for cell, actual in loaded:
        expected = dict(pairs)[cell]
        assert actual.residual_probability == expected.residual_probability
        assert actual.top_logprobs == tuple((token, pytest.approx(p, abs=6e-6)) for token, p in expected.top_logprobs)


def test_an_impossible_token_keeps_probability_zero_and_does_not_disturb_the_next(tmp_path):
    save_responses(tmp_path, [(cell, Reading(None, (("a", -0.25), ("b", -math.inf)))) for cell in CELLS])
    for _, reading in load_responses(tmp_path):
        assert [math.exp(logprob) for _, logprob in reading.top_logprobs] == [math.exp(-0.25), 0]


def test_the_first_response_to_a_cell_is_kept(tmp_path):
    save_responses(tmp_path, *([(cell, Reading(None, ((token, -1.0),))) for cell in CELLS] for token in "ab"))
    assert {reading.top_logprobs for _, reading in load_responses(tmp_path)} == {(("a", -1.0),)}


def test_a_paid_call_of_many_cells_keeps_its_cost(tmp_path):
    paid = Reading(None, (("a", -1.0),), usage=Usage(dollars=0.5))
    save_responses(tmp_path, zip(CELLS, [paid, *make_distributions(0)[1:]], strict=True))
    with open_store(tmp_path) as store:
        assert sum(store.get_query_costs("model", "digest").values()) == 0.5


def test_a_format_2_file_is_read_unchanged_and_migrated_on_writing(tmp_path):
    pairs = [(cell, Reading(None, (("a", -1.0),))) for cell in CELLS]
    save_responses(tmp_path, pairs[:1])
    execute_script(tmp_path, "DROP TABLE batches; PRAGMA user_version = 2")
    content = (tmp_path / "run.sqlite").read_bytes()
    assert load_responses(tmp_path) == pairs[:1] and (tmp_path / "run.sqlite").read_bytes() == content
    save_responses(tmp_path, pairs[1:])
    assert load_responses(tmp_path) == pairs


@pytest.mark.parametrize(
    "change",
    [
        "readings SET continuations = '[1, 2'",
        "readings SET continuations = '[5]'",
        "readings SET missing = 'unknown'",
        "batches SET cells = 'text'",
        "batches SET header = cells",
        "batches SET data = header",
    ],
)
def test_a_damaged_response_gets_a_message(tmp_path, change):
    pairs = list(zip(CELLS, make_distributions(0), strict=True))
    save_responses(tmp_path, pairs[:1], pairs[1:])
    execute_script(tmp_path, f"UPDATE {change}")
    with pytest.raises(InputError, match="is damaged"):
        load_responses(tmp_path)
