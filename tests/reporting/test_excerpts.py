import random
import string

import pytest

from spurious.reporting import excerpts
from spurious.screening import sharing
from spurious.transcripts.transcript import Message, Transcript

EMAIL_ADDRESS = "quentin@example.org"
TOKEN = "".join(random.Random(0).choices(string.ascii_letters, k=32))


def build_excerpt(text):
    return excerpts.format_excerpt(Transcript("1", (Message("user", text), Message("assistant", text))))


@pytest.mark.parametrize(
    ("text", "private_prefix"),
    [(EMAIL_ADDRESS, "que"), ("4111 1111 1111 1111", "411"), (f"SLACK_TOKEN={TOKEN}", TOKEN[:3])],
)
def test_truncation_leaves_no_prefix_of_private_text(text, private_prefix):
    for offset in range(130, 160):
        assert private_prefix not in build_excerpt(f"{'.' * offset} {text} and more")


def test_long_message_is_scanned_partially(monkeypatch):
    scanned_lengths = []
    monkeypatch.setattr(excerpts, "mask_excerpt", lambda text: scanned_lengths.append(len(text)) or text)
    assert build_excerpt("a" * 1_000_000) == f"User: {'a' * 160}… Assistant: {'a' * 160}…"
    assert 0 < sum(scanned_lengths) < 100_000


def test_address_at_the_scan_limit_is_not_shown():
    text = "Hi".ljust(excerpts._MAX_SCANNED_CHARACTERS - 10) + EMAIL_ADDRESS
    assert build_excerpt(text) == "User: Hi… Assistant: Hi…"


@pytest.mark.slow
def test_answers_ids_and_notes_are_masked(screened_run):
    result = screened_run.result.model_copy(
        update={
            "probes": [screened_run.result.probes[0].model_copy(update={"answer": EMAIL_ADDRESS})],
            "tested": [screened_run.result.tested[0].model_copy(update={"id": f"chat of {EMAIL_ADDRESS}"})],
            "notes": [f"Skipped {EMAIL_ADDRESS}"],
        }
    )
    masked = sharing.mask_result(result)
    assert (masked.probes[0].answer, masked.tested[0].id) == ("[EMAIL]", "chat of [EMAIL]")
    assert masked.notes == ["Skipped [EMAIL]"]
    assert sharing.redact_result(result, []).probes[0].answer == "[EMAIL]"
