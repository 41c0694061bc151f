import json

import numpy as np
import pytest
from scipy.stats import spearmanr

import spurious as sp
from spurious.scoring.report import build_sections
from spurious.stats.correlation import estimate_rank_correlation
from testing.planted import GIVEAWAY, Planted, make_tasks
from testing.samples import TOY, make_chats, make_sources


@pytest.fixture
def score(detectors):
    return lambda rows, **options: sp.score(detectors("probabilities"), rows, model=Planted("probabilities"), **options)


def make_rollouts(step_count=3, count=8):
    """The giveaway is in more of the rollouts at each step."""
    return [
        task | {"step": 100 * step, "info": {"env": "ab"[index % 2]}, "label": "mine"}
        for step in range(step_count)
        for index in range(count)
        for task in make_tasks(f"{step} {index}", 1, GIVEAWAY * (index < count * step / (step_count - 1)))
    ]


def test_means_and_rank_correlation_match_the_rows(score):
    scores = score(make_rollouts(), group_by="step")
    frame = scores.to_pandas()
    expected = frame.groupby("step")["probability"].mean()
    assert {group.key: group.mean_probability for group in scores.groups} == pytest.approx(expected.to_dict())
    expected_log_odds = frame.groupby("step")["detector_log_odds"].mean()
    assert [group.mean_log_odds for group in scores.groups] == pytest.approx(list(expected_log_odds))
    assert scores.groups[0].high < 0.5 < scores.groups[2].low
    assert scores.rank_correlation.value == pytest.approx(spearmanr(frame["step"], frame["probability"]).statistic)
    assert scores.rank_correlation.low > 0
    assert (set(frame["fields.label"]), set(frame["info.env"])) == ({"mine"}, {"a", "b"})
    assert "no proof of cause" in scores.page.read_text()


def test_copies_of_a_task_do_not_narrow_the_interval(score):
    [once], [repeated] = (score(make_rollouts() * count, group_by="source").groups for count in (1, 5))
    assert (repeated.transcripts, repeated.tasks) == (120, 24)
    assert (repeated.low, repeated.high) == pytest.approx((once.low, once.high))


def test_rows_without_the_key_or_a_score_are_counted(score):
    unanswered = {"messages": [{"role": "user", "content": "Hello?"}], "info": {"env": "c"}}
    scores = score([*make_rollouts(2, 2), unanswered, *make_tasks("plain", 1)], group_by="info.env")
    counts = [(group.key, group.transcripts, group.mean_probability is None) for group in scores.groups]
    assert counts == [("a", 2, False), ("b", 2, False), ("c", 0, True), (None, 1, False)]
    assert (scores.groups[2].doubtful, scores.rank_correlation) == (1, None)


def test_an_unknown_key_costs_nothing(detectors):
    model = Planted("probabilities")
    with pytest.raises(sp.InputError, match=r"keys include: info\.env"):
        sp.score(detectors("probabilities"), make_rollouts(), model=model, group_by="env")
    assert model.calls == 0


def test_many_values_are_binned_and_plotted(score, tmp_path):
    scores = score(make_rollouts(30, 1), group_by="step")
    assert (len(scores.groups), [group.transcripts for group in scores.bins]) == (30, [3] * 10)
    assert scores.bins[0].key == 100
    assert len(scores.report().to_pandas()["groups"]) == 30


def test_the_summary_precedes_the_twenty_highest_rows(score):
    rows = [row | {"id": f"{'long-file-name-' * 5}:{index}"} for index, row in enumerate(make_rollouts(3, 10))]
    scores = score(rows)
    summary, *_, table = build_sections(scores)[0].blocks
    expected = sorted(scores.transcripts, key=lambda row: -row.detector_log_odds)[:20]
    assert "of 30 are classified" in summary.text
    assert [row[0].rpartition(":")[2] for row in table.rows] == [row.id.rpartition(":")[2] for row in expected]
    assert max(len(row[0]) for row in table.rows) <= 30 and all(map(any, zip(*table.rows, strict=True)))
    assert list(scores.report().to_pandas()["scores"]["transcript"]) == [row["id"] for row in rows]


def test_command_prints_groups_and_fields(cli, tmp_path):
    sp.screen(TOY, make_sources(), questions=6, calls=4, out="run")
    rows = [{"messages": chat, "passed": index % 2 == 0} for index, chat in enumerate(make_chats("new", 6))]
    (tmp_path / "new.jsonl").write_text("\n".join(map(json.dumps, rows)))
    code, output, messages = cli("score", "run", "new.jsonl", "--group-by", "passed", "--json", "--export", "figures")
    result = json.loads(output)
    assert (code, result["transcripts"][0]["fields"]) == (0, {"passed": True}), messages
    assert [(group["key"], group["transcripts"]) for group in result["groups"]] == [(False, 3), (True, 3)]
    assert all(group["low"] <= group["mean_probability"] <= group["high"] for group in result["groups"])
    assert {"groups.csv", "groups.pdf", "scores.csv"} <= {path.name for path in (tmp_path / "figures").iterdir()}


def test_rank_correlation_seldom_excludes_zero_for_clustered_noise():
    rng, false_positive_count = np.random.default_rng(0), 0
    for _ in range(400):
        groups = np.repeat(np.arange(20), rng.integers(1, 9, 20))
        x, y = rng.normal(size=(2, 20))[:, groups] + 0.3 * rng.normal(size=(2, len(groups)))
        interval = estimate_rank_correlation(x, y, groups)
        false_positive_count += not interval.low <= 0 <= interval.high
    assert false_positive_count <= 0.07 * 400
