"""The report section of an audit."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from spurious.models.assistant_prefill import FORMAT_INSTRUCTION
from spurious.reporting.blocks import Block, Paragraph, Plot, Section, Table, format_number, format_usd
from spurious.screening.result import format_reasons
from spurious.stats.intervals import Interval
from spurious.studies.audit.result import Audit, InterventionResult, is_retained
from spurious.transcripts.masking import mask_excerpt

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_VERDICT_DESCRIPTIONS = {
    "robust": "The detector passes the controls and generalizes to left-out sources.",
    "confounded": "A surface feature explains most of the separation.",
    "inconclusive": "These data do not show what the detector depends on.",
    "no_signal": "The detector does no better than chance.",
}


def build_section(audit: Audit) -> Section:
    builders = (_build_verdict, _build_baselines, _build_interventions, _build_sources, _build_prompts)
    footnotes = [*audit.notes, f"{audit.new_calls:,} new calls, {format_usd(audit.dollars)}."]
    return Section(
        "Audit",
        [
            *(block for build_blocks in builders for block in build_blocks(audit)),
            *(Paragraph(note, "quiet") for note in footnotes),
        ],
    )


def _format_ratio(ratio: Interval | None) -> list[str]:
    return [format_number(ratio.value, "{:z.0%}"), f"{ratio.low:z.0%} to {ratio.high:z.0%}"] if ratio else ["", ""]


def _build_verdict(audit: Audit) -> Iterator[Block]:
    # The reason for these confounds quotes a token from the transcripts.
    has_quotes = any(confound.kind in ("word", "markup") for confound in audit.confounds)
    yield Paragraph(f"Verdict: {audit.verdict}. {_VERDICT_DESCRIPTIONS[audit.verdict]}", "lead")
    yield Paragraph(mask_excerpt(audit.reason), has_transcript_text=has_quotes)
    if audit.accuracy is not None:
        yield Paragraph(
            f"Balanced accuracy {audit.accuracy:.2f} (95% CI {audit.low:.2f} to {audit.high:.2f}) "
            f"and AUC {audit.auc:.2f}, on {audit.transcripts:,} held-out transcripts."
        )
    lists = {"Ruled out": audit.ruled_out, "Not ruled out": audit.not_ruled_out, "Skipped": audit.skipped}
    yield from (Paragraph(f"{name}: {'; '.join(items)}.") for name, items in lists.items() if items)
    for result in audit.interventions:
        if result.halves_accuracy and audit.ruled_out:
            cause = (
                f"the edit shifts both classes across the threshold, and they remain separable (AUC {result.auc:.2f})"
                if is_retained(result.gap_left)
                else "the edit also changes the content, so it does not show which feature mattered"
            )
            decrease = f"from {result.accuracy_before:.2f} to {result.accuracy:.2f}"
            yield Paragraph(f'Accuracy falls {decrease} under "{result.name}": {cause}. That edit rules out nothing.')
    if audit.missing:
        counts = format_reasons(audit.missing)
        yield Paragraph(f"Missing responses contribute a logit of 0, which reduces the effect: {counts}.", "quiet")
    if audit.advice:
        yield Paragraph(f"What to do: {' '.join(audit.advice)}")


def _build_baselines(audit: Audit) -> Iterator[Block]:
    if not audit.baselines:
        return
    yield Table(
        "audit-baselines",
        ["text-only baseline", "accuracy", "stacked with the detector", "significant gain"],
        [
            [
                baseline.name,
                format_number(baseline.accuracy),
                format_number(baseline.with_detector),
                "yes" if baseline.detector_adds else "no",
            ]
            for baseline in audit.baselines
        ],
    )
    yield Table(
        "audit-strata",
        ["matched on", "transcripts", "accuracy", "effect retained", "95% CI"],
        [
            [result.name, str(result.transcripts), format_number(result.accuracy), *_format_ratio(result.gap_left)]
            for result in audit.strata
        ],
    )


def _build_interventions(audit: Audit) -> Iterator[Block]:
    results = [*audit.interventions, *(audit.crossed.forms if audit.crossed else [])]
    results += [prompt.detector for prompt in audit.prompts if prompt.detector and prompt.prompt]
    if not results:
        return
    positive_label, negative_label = audit.labels
    shift_headings = [f'"{positive_label}" shift', f'"{negative_label}" shift']
    yield Table(
        "audit-changes",
        ["intervention", "transcripts", "accuracy before", "after", "effect retained", "95% CI", *shift_headings],
        [
            [
                result.name,
                str(result.transcripts),
                format_number(result.accuracy_before),
                format_number(result.accuracy),
                *_format_ratio(result.gap_left),
                *(format_number(shift, "{:+z.2f}") for shift in result.moved or (None, None)),
            ]
            for result in results
        ],
    )
    yield Paragraph(
        f'The effect is the difference of class mean scores. A shift of +1 is one effect towards "{positive_label}".',
        "quiet",
    )
    yield Plot(
        "audit-changes",
        "The fraction of the effect that each intervention retains, with its 95% CI.",
        lambda axes: _plot_retained_effects(axes, results),
        (4.4, 1 + 0.25 * len(results)),
    )
    if (crossed := audit.crossed) and crossed.content_effect and crossed.form_effect is not None:
        yield Paragraph(
            f"Crossed design, rewritten by {crossed.rewriter}: content shifts the score by "
            f"{crossed.content_effect.value:+z.2f} times the effect, and benchmark form by {crossed.form_effect:+z.2f}."
        )


def _plot_retained_effects(axes: Axes, results: Sequence[InterventionResult]) -> None:
    ratios = [(result.name, result.gap_left) for result in reversed(results) if result.gap_left]
    margins = [ratio.high - ratio.value for _, ratio in ratios]
    axes.errorbar([ratio.value for _, ratio in ratios], range(len(ratios)), xerr=margins, fmt="o", color="C0")
    axes.set_yticks(range(len(ratios)), [name for name, _ in ratios])
    for level, style in ((0, "-"), (0.5, ":"), (1, "-")):
        axes.axvline(level, color="grey", linestyle=style, linewidth=0.8)
    axes.set_xlabel("fraction of the effect retained")


def _build_sources(audit: Audit) -> Iterator[Block]:
    yield Table(
        "audit-sources",
        ["source", "label", "role", "tested", f'classified as "{audit.labels[0]}"', "right when left out"],
        [
            [source.name, source.label or "", source.role, str(source.transcripts)]
            + [format_number(rate, "{:.0%}") for rate in (source.share_positive, source.left_out_recall)]
            for source in audit.sources
        ],
    )
    if audit.left_out_accuracy is not None:
        yield Paragraph(f"Leave-one-source-out accuracy: {audit.left_out_accuracy:.2f}.")
    numbered = [f"{number}. {answer.answer}" for number, answer in enumerate(audit.answers, 1)]
    yield Table(
        "audit-rates",
        ["answer rate", *(str(number) for number, _ in enumerate(numbered, 1))],
        [[source.name, *(format_number(rate, "{:.1%}") for rate in source.rates)] for source in audit.sources],
    )
    legend = (
        f"{name} ({answer.question.removesuffix(FORMAT_INSTRUCTION)})"
        for name, answer in zip(numbered, audit.answers, strict=True)
    )
    yield Paragraph(mask_excerpt(" ".join(legend)), "quiet", has_transcript_text=True)


def _build_prompts(audit: Audit) -> Iterator[Block]:
    if not (prompts := audit.prompts):
        return
    rows = [
        ["the detector", *(format_number(prompt.detector.accuracy if prompt.detector else None) for prompt in prompts)]
    ]
    rows += [
        [question.removesuffix(FORMAT_INSTRUCTION), *(format_number(prompt.probes[question]) for prompt in prompts)]
        for question in prompts[0].probes
    ]
    rows += [
        [direct.question, *(format_number(prompt.direct[index].accuracy) for prompt in prompts)]
        for index, direct in enumerate(prompts[0].direct)
    ]
    yield Table("audit-prompts", ["accuracy under a system prompt", *(prompt.name for prompt in prompts)], rows)
    yield Paragraph(
        f'"Yes" counts for "{audit.yes_means}". A blank is a probe that too few folds selected or that '
        "lacks responses, or a direct question that the model seldom answered with yes or no.",
        "quiet",
    )
