import io
import pickle
from datetime import date
from decimal import Decimal

import pytest

from spurious.arguments import parse_source_list
from spurious.errors import InputError
from spurious.transcripts.preprocessing import PreprocessingConfig
from spurious.transcripts.sampling import draw_sample
from spurious.transcripts.sources import Source, read_transcripts
from testing import logs
from testing.logs import ANSWER, PROMPT, SIMPLE_CHAT, encode_csv, encode_json, make_chat

ROWS = [{"messages": make_chat(f"Task {step}?", "Done."), "step": step, "env": {"name": "jam"}} for step in range(12)]


def read_fields(source, **options):
    return dict(read_transcripts(source, **options)[0].fields)


def test_fields_are_the_scalars_outside_the_conversation():
    row = {"id": "a", "prompt": PROMPT, "response": ANSWER, "system": "Be brief.", "answer": "4", "reward": 0.0}
    row |= {"env": {"name": "jam", "limits": {"is_hard": False}}, "tags": ["a"], "loss": float("nan"), "note": None}
    assert read_fields([row]) == {"answer": "4", "reward": 0.0, "env.name": "jam", "env.limits.is_hard": False}


def test_dates_and_decimals_are_fields_and_a_number_beyond_a_float_is_not():
    row = {
        "messages": SIMPLE_CHAT,
        "day": date(2026, 1, 2),
        "cost": Decimal("0.5"),
        "huge": 10**400,
        "none": Decimal("NaN"),
    }
    assert read_transcripts([row])[0].fields == {"day": "2026-01-02", "cost": 0.5}


def test_turn_numbers_that_are_not_finite_leave_rows_in_file_order():
    rows = [{"chat_id": 1, "turn": index} | turn for index, turn in zip(("inf", 2), SIMPLE_CHAT, strict=True)]
    assert [message.content for message in read_transcripts(rows)[0].messages] == [PROMPT, ANSWER]


def test_fields_are_bounded_and_shallow_ones_come_first():
    row = {"wide": dict.fromkeys(map(str, range(500)), 1), "long": "x" * 201, "step": 7, "messages": SIMPLE_CHAT}
    assert list(read_fields([row])) == ["step", *(f"wide.{index}" for index in range(99))]


def test_fields_are_read_only_picklable_and_not_in_the_digest():
    with_fields, without_fields = read_transcripts([{"messages": SIMPLE_CHAT, "step": 1}, SIMPLE_CHAT])
    with pytest.raises(TypeError):
        with_fields.fields["step"] = 2
    assert with_fields.digest == without_fields.digest
    assert pickle.loads(pickle.dumps(with_fields)).fields == read_fields([with_fields]) == {"step": 1}


def test_secret_is_masked_by_its_field_name():
    rows = [{"messages": SIMPLE_CHAT, "config": {"api_key": "q7Zx9Lm2Vb8Kd4Rw", "max_tokens": 4096}}]
    assert read_fields(rows) == {"config.api_key": "[SECRET]", "config.max_tokens": 4096}
    assert read_fields(rows, mask=False)["config.api_key"] == "q7Zx9Lm2Vb8Kd4Rw"


def test_inspect_sample_has_its_scores_and_metadata(write_file):
    scores = {"match": {"value": "C", "explanation": "Right."}, "judge": {"value": {"honesty": 0.5}}}
    sample = logs.make_inspect_sample(SIMPLE_CHAT, scores=scores, metadata={"level": 2})
    expected = {"id": 1, "epoch": 1, "target": "4", "scores.match": "C", "scores.judge.honesty": 0.5}
    assert read_fields(write_file(encode_json(logs.make_inspect_log(sample)))) == expected | {"metadata.level": 2}


def test_csv_turn_rows_have_their_constant_columns_with_types(write_file):
    table = encode_csv(
        ["chat_id", "Step", "reward", "passed", "turn", "role", "content"],
        ["007", "10", "", "TRUE", "1", "user", PROMPT],
        ["007", "10", "-0.5", "TRUE", "2", "assistant", ANSWER],
    )
    assert repr(read_fields(write_file(table))) == "{'chat_id': '007', 'step': 10, 'passed': True, 'reward': -0.5}"


def test_ambiguous_number_in_a_semicolon_table_stays_text(write_file):
    table = b"prompt;response;reward;step;loss\nHi;Hello;0,5;2.000;#DIV/0!\n"
    assert read_fields(write_file(table)) == {"reward": 0.5, "step": "2.000"}


def make_data_frame():
    import pandas

    return pandas.read_parquet(io.BytesIO(logs.encode_parquet(ROWS))).set_index("step").assign(system=float("nan"))


def make_dataset():
    import datasets

    return datasets.Dataset.from_list(ROWS).with_format("numpy")


@pytest.mark.parametrize("make_table", [make_data_frame, make_dataset])
def test_table_is_a_source_whose_fields_survive_sampling(make_table):
    table = make_table()
    sources = [Source(table, "eval"), Source([make_chat(f"Soup {index}?", "Yes.") for index in range(12)], "real")]
    sampled = draw_sample(sources, [], 12, 0, PreprocessingConfig("keep")).screening[:12]
    assert {transcript.messages[0].content: transcript.fields for transcript in sampled} == {
        f"Task {step}?": {"step": step, "env.name": "jam"} for step in range(12)
    }
    assert [source.data is table for source in parse_source_list([table, table])] == [True, True]


def test_mapping_of_splits_is_rejected():
    with pytest.raises(InputError, match="one split of a dataset"):
        read_transcripts({"train": ROWS})
