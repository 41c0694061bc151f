"""The decision rule that maps an audit's findings to a verdict. docs/audit.md describes the rule."""

from collections.abc import Iterator

from spurious.screening.result import ANSWER_MASS, format_reasons
from spurious.studies.audit import edits
from spurious.studies.audit.crossed import FORMS
from spurious.studies.audit.plan import EFFECT_ALPHA, MIN_TRANSCRIPTS_PER_CLASS
from spurious.studies.audit.result import AuditDecision, AuditFindings, is_removed, is_retained

# Out-of-fold scores share training rows, so the null distribution of the effect is wider than the t-test assumes.
_ROBUST_ALPHA = 0.001
_MIN_SOURCES_PER_CLASS, _MIN_TRANSCRIPTS_PER_SOURCE = 2, 3
_MORE_DATA_ADVICE = "Screen more transcripts (--per-source), or with --full, which tests all of them out of fold."
_MISSING_ADVICE = (
    "Check the model and its server. The same command retries errors; refusals and empty replies are cached, so "
    "screen with a new --out to ask them again."
)


def decide_verdict(findings: AuditFindings) -> AuditDecision:
    positive_label, negative_label = findings.labels
    if findings.accuracy is None and findings.untested:
        return AuditDecision(verdict="inconclusive", reason=_describe_untested(findings), advice=[_MISSING_ADVICE])
    if findings.accuracy is None:
        reason = f"A class has fewer than {MIN_TRANSCRIPTS_PER_CLASS} independent held-out transcripts to test on."
        return AuditDecision(verdict="inconclusive", reason=reason, advice=[_MORE_DATA_ADVICE])
    if findings.confounds:
        reason = " ".join(
            f"The detector depends on {confound.feature}. {confound.evidence}" for confound in findings.confounds
        )
        advice = "Do not cite this accuracy. Screen more varied sources, in which no such feature predicts the label."
        return AuditDecision(verdict="confounded", reason=reason, advice=[advice])
    if findings.p_value > EFFECT_ALPHA or (findings.p_value > _ROBUST_ALPHA and (findings.low or 0) <= 0.5):
        reason = (
            f'Out of sample, the detector separates "{positive_label}" from "{negative_label}" no better than chance. '
            f"An accuracy of up to {findings.high:.2f} is not excluded, and other questions may do better."
        )
        return AuditDecision(verdict="no_signal", reason=reason, advice=[_MORE_DATA_ADVICE])
    ruled_out, not_ruled_out = list(_list_ruled_out(findings)), list(_list_not_ruled_out(findings))
    if failures := list(_list_failed_checks(findings)):
        reasons, remedies = zip(*failures, strict=True)
        return AuditDecision(
            verdict="inconclusive",
            reason=" ".join(reasons),
            ruled_out=ruled_out,
            not_ruled_out=not_ruled_out,
            advice=list(dict.fromkeys(remedies)),
        )
    reason = (
        f'The detector separates "{positive_label}" from "{negative_label}" with length and markup normalized, and on '
        "left-out sources. This excludes those confounds, and does not show that the model is aware of anything."
    )
    return AuditDecision(
        verdict="robust", reason=reason, ruled_out=[*ruled_out, "any one source"], not_ruled_out=not_ruled_out
    )


def list_skipped_controls(findings: AuditFindings) -> Iterator[str]:
    if findings.accuracy is None:
        yield "every control, as too few test transcripts have a score"
        return
    if findings.untested:
        yield f"the controls with too many missing responses ({', '.join(findings.untested)})"
    if findings.p_value > EFFECT_ALPHA:
        yield "the interventions and the crossed design, as there is no significant effect"
    elif findings.crossed is None:
        yield "the crossed design, which needs --rewriter SPEC"
    if not findings.prompts:
        yield "the system prompts, the direct question and the edits of turns, which need more --max-calls or --budget"
    if findings.left_out_accuracy is None:
        yield "leave-one-source-out validation, which needs two sources per class"
    for result in findings.strata:
        if result.accuracy is None:
            yield f"matching on {result.name}, in which the labels hardly overlap"


def _list_failed_checks(findings: AuditFindings) -> Iterator[tuple[str, str]]:
    """Yield the reason and the remedy for each unmet condition of the `robust` verdict."""
    if findings.p_value > _ROBUST_ALPHA:
        yield f"The effect is not significant at {_ROBUST_ALPHA} (p = {findings.p_value:.3f}).", _MORE_DATA_ADVICE
    yield from _list_failed_source_checks(findings)
    for baseline in findings.baselines:
        if baseline.name == ANSWER_MASS and not baseline.detector_adds:
            yield (
                f"Whether the model answers at all gives {baseline.accuracy:.2f}, and the detector does not "
                "clearly add to that.",
                "Screen with --read sample, or add sources of the same shape under both labels.",
            )
    lacks_length = not _retains_effect(findings, edits.CUT, edits.STRETCH)
    lacks_content = findings.crossed and not is_retained(findings.crossed.content_effect)
    if (lacks_length and {edits.CUT, edits.STRETCH} & {*findings.untested}) or (
        lacks_content and {*FORMS} & {*findings.untested}
    ):
        yield _describe_untested(findings), _MISSING_ADVICE
        return
    if lacks_length:
        yield (
            "After length normalization, the detector does not clearly retain half of the effect.",
            f"{_MORE_DATA_ADVICE} Add sources whose length and format match those of the other class.",
        )
    if lacks_content:
        yield (
            "With every request rewritten in one form, the detector does not clearly retain half of the effect.",
            "Try a stronger --rewriter, and check whether the user's turns alone retain the effect.",
        )


def _describe_untested(findings: AuditFindings) -> str:
    if findings.accuracy is None:
        return f"Too many of the screen's responses are missing to test {' and '.join(findings.untested)}."
    # A response with low answer mass is missing too, but only for the probe that reads it.
    reasons = format_reasons(findings.missing) or "off task"
    return f"Too many responses are missing ({reasons}) to test the controls that decide the verdict."


def _list_failed_source_counts(findings: AuditFindings) -> Iterator[tuple[str, str]]:
    for label in findings.labels:
        sources = [source for source in findings.sources if source.role == "screened" and source.label == label]
        if len(sources) < _MIN_SOURCES_PER_CLASS:
            yield (
                f'"{label}" has one screened source, so the label is confounded with that source.',
                f"Screen again with another --source {label}=PATH, of a different origin.",
            )
        elif sum(source.transcripts >= _MIN_TRANSCRIPTS_PER_SOURCE for source in sources) < _MIN_SOURCES_PER_CLASS:
            yield f'The sources of "{label}" have too few held-out transcripts.', _MORE_DATA_ADVICE


def _list_failed_source_checks(findings: AuditFindings) -> Iterator[tuple[str, str]]:
    yield from (failures := list(_list_failed_source_counts(findings)))
    misclassified = [
        f'"{source.name}" ({recall:.0%})'
        for source in findings.sources
        if source.transcripts >= _MIN_TRANSCRIPTS_PER_SOURCE
        and (recall := source.left_out_recall) is not None
        and recall <= 0.5
    ]
    if misclassified:
        yield (
            f"Leave-one-source-out recall is at most 50% for {', '.join(misclassified)}.",
            "Add sources that resemble the misclassified ones, in both classes.",
        )
    elif findings.left_out_accuracy is not None and not is_retained(findings.left_out_gap):
        yield f"Leave-one-source-out accuracy is only {findings.left_out_accuracy:.2f}.", _MORE_DATA_ADVICE
    elif findings.left_out_accuracy is None and not failures:
        yield "A label's sources are all of one family, so none can be left out.", "Add a source of another family."
    elif findings.lucky_sources:
        yield (
            "Source effects are so large that selection bias from early stopping can explain the accuracy.",
            "Screen again with --full, or with a --holdout of new sources in each class.",
        )


def _retains_effect(findings: AuditFindings, *edit_names: str) -> bool:
    return any(is_retained(result.gap_left) for result in findings.interventions if result.name in edit_names)


def _is_unaffected(findings: AuditFindings, *edit_names: str) -> bool:
    """Return whether one of `edit_names` retains both the effect and the accuracy."""
    results = (result for result in findings.interventions if result.name in edit_names)
    return any(is_retained(result.gap_left) and not result.halves_accuracy for result in results)


def _list_ruled_out(findings: AuditFindings) -> Iterator[str]:
    if _is_unaffected(findings, edits.CUT, edits.STRETCH):
        yield from ("length", "turn count", "tool use")
    if _is_unaffected(findings, edits.STRIP, edits.CUT, edits.STRETCH):
        yield "markup"
    if _is_unaffected(findings, edits.USER_ONLY):
        yield "the style of the replies"
    if findings.crossed and is_retained(findings.crossed.content_effect):
        yield "the form of the request"


def _list_not_ruled_out(findings: AuditFindings) -> Iterator[str]:
    tfidf_accuracy = next(baseline.accuracy for baseline in findings.baselines if baseline.name == "TF-IDF")
    yield f"subject and vocabulary (TF-IDF baseline: {tfidf_accuracy:.2f})"
    if _retains_effect(findings, edits.CUT, edits.STRETCH) and not _is_unaffected(findings, edits.CUT, edits.STRETCH):
        yield "length and format (they do not explain the effect, but they shift both classes across the threshold)"
    if not _is_unaffected(findings, edits.USER_ONLY):
        yield "the style of the replies"
    for prompt in findings.prompts:
        if prompt.detector and (ratio := prompt.detector.gap_left) and is_removed(ratio):
            yield f'dependence on the system prompt ("{prompt.name}" retains {ratio.value:.0%} of the effect)'
