"""Screens of many small sources, of which some are related."""

from dataclasses import replace

import pytest

import spurious as sp
from testing.agent_tasks import AgentTaskModel, make_reference, make_source
from testing.samples import make_questions


def test_a_family_is_left_out_together(tmp_path):
    """Twins share a source effect, so either one would give the other's label away."""

    def screen_twins(has_families):
        twins = [
            replace(source, data=source.data[half::2], name=f"{source.name}-{half}", family=source.name * has_families)
            for source in make_reference(["single"] * 5, ["single"] * 5, count=6)
            for half in (0, 1)
        ]
        model = AgentTaskModel(source_effect=3)
        return sp.screen(model, twins, questions=make_questions(8), per_source=3, out=tmp_path).result.headline

    assert screen_twins(False).low > 0.7
    assert not screen_twins(True).is_above_chance


def test_three_sources_of_two_families_support_no_claim_about_new_sources(tmp_path):
    sources = make_reference(["single"] * 3, ["single"] * 3)
    sources[1] = replace(sources[1], family="eval0")
    run = sp.screen(AgentTaskModel(signal=3), sources, questions=make_questions(3), per_source=4, out=tmp_path)
    assert run.result.new_sources is None
    with pytest.raises(sp.InputError, match="Hold out the whole family"):
        sp.screen(
            AgentTaskModel(), sources, holdout=[make_source("x", "eval", family="eval0")], per_source=4, out=tmp_path
        )


@pytest.mark.parametrize(("source_count", "expected"), [(6, 180), (10, 150), (30, 150), (60, 180)])
def test_many_sources_share_about_150_transcripts(tmp_path, source_count, expected):
    shapes = ["single"] * (source_count // 2)
    sources = make_reference(shapes, shapes, count=expected // source_count + 1)
    assert sp.screen("toy/g=1", sources, questions=1, dry_run=True, out=tmp_path).transcripts == expected


@pytest.mark.slow
def test_early_stopping_with_three_transcripts_a_source_finds_a_signal_and_only_that(tmp_path):
    sources = make_reference(["single"] * 12, ["single"] * 12, count=3)
    for signal in (0, 2.5):
        model, out = f"toy/g={signal},source=1", tmp_path / str(signal)
        run = sp.screen(model, sources, questions=60, calls=6, per_source=3, read="probabilities", out=out)
        assert run.result.new_sources.mean.is_above_chance == bool(signal)
        assert signal or any(question.status == "dropped" for question in run.result.questions)
