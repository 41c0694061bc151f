"""A screen's report sections, for the terminal, `report.html` and notebooks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from spurious.models.assistant_prefill import FORMAT_INSTRUCTION
from spurious.reporting.blocks import Block, Number, Paragraph, Section, Snippet, Table, format_percent
from spurious.reporting.excerpts import format_excerpt, remove_quoted_blocks
from spurious.reporting.html import NO_EXCERPTS_NOTICE
from spurious.reporting.report import Report
from spurious.screening import plots
from spurious.screening.headline import (
    build_accuracy_table,
    describe_findings,
    describe_headline,
    describe_interval_scopes,
    describe_labels_and_cost,
    describe_rates,
    describe_rule,
    list_metrics,
)
from spurious.screening.methods import describe_methods, format_citations
from spurious.screening.record import ScreenRecord
from spurious.screening.result import Prediction, Question, Result, TopProbe, format_reasons
from spurious.screening.sharing import mask_result, redact_result
from spurious.text import pluralize
from spurious.transcripts.transcript import Transcript

_HAS_EXCERPTS = "This report may quote transcripts. `spurious report DIR --no-excerpts` leaves their text out."
_MAX_ERRORS_SHOWN = 10
_MAX_RATE_COLUMNS = 6
_SCORE_HEADINGS = ["accuracy", "shrunk", "significant"]


def build_report(
    record: ScreenRecord, transcripts: Sequence[Transcript], study_sections: Sequence[Section], excerpts: bool
) -> Report:
    result = mask_result(record.result) if excerpts else redact_result(record.result, transcripts)
    verdicts = [
        replace(block, text=f"{study.title}. {block.text}", tone="lead" if study.title == "Audit" else "plain")
        for study in study_sections
        for block in study.blocks[:1]
        if isinstance(block, Paragraph) and block.tone == "lead"
    ]
    summary = _build_summary(result, verdicts)
    builders = (
        _build_accuracy,
        _build_probes,
        _build_source_rates,
        _build_sources,
        _build_null_comparison,
        _build_calibration,
    )
    sections = [
        replace(
            summary, blocks=[*summary.blocks, Paragraph(_HAS_EXCERPTS if excerpts else NO_EXCERPTS_NOTICE, "quiet")]
        ),
        *(build(result) for build in builders),
        *study_sections,
        _build_methods(record),
        _build_errors(result, {transcript.digest: transcript for transcript in transcripts}),
        _build_appendix(result),
    ]
    shown = [section if excerpts else remove_quoted_blocks(section) for section in sections if section.blocks]
    return Report(f"Spurious probes of {result.model}", shown)


def build_terminal_sections(result: Result, verdict: str | None) -> list[Section]:
    """The summary comes last, so that it is on screen when the command ends."""
    verdicts = [Paragraph(f"The audit's verdict is {verdict}.", "lead")] if verdict else []
    summary: list[Block] = [Paragraph(describe_headline(result), "lead"), *verdicts, build_accuracy_table(result)]
    summary += [*list(list_metrics(result))[-1:], *_describe_limits(result), _describe_scope(result)]
    return [_build_probes(result), _build_sources(result), Section("", summary)]


def _build_summary(result: Result, verdicts: Sequence[Paragraph]) -> Section:
    verdicts = sorted(verdicts, key=lambda paragraph: paragraph.tone != "lead")
    blocks: list[Block] = [Paragraph(describe_headline(result, has_accuracy=False), "lead"), *list_metrics(result)]
    blocks += [*verdicts, *_describe_limits(result)]
    blocks += [plots.plot_accuracies(result)] if result.headline else []
    return Section("", [*blocks, *plots.plot_answer_rates(result)[:1], _describe_scope(result)])


def _describe_limits(result: Result) -> list[Paragraph]:
    return [Paragraph(text)] if (text := " ".join(describe_findings(result))) else []


def _describe_scope(result: Result) -> Paragraph:
    output_mode = "Sampled answers" if result.read == "sample" else "Answer probabilities"
    return Paragraph(
        "Accuracy is balanced, so 0.5 is chance. Probes can follow format, length or wording: these figures do not "
        f"show that the model is aware of anything. {output_mode}, --recipe {result.recipe}. "
        f"{describe_labels_and_cost(result)}",
        "quiet",
    )


def _build_accuracy(result: Result) -> Section:
    blocks: list[Block] = [build_accuracy_table(result), Paragraph(describe_interval_scopes(result), "quiet")]
    return Section("Accuracy", blocks if result.evaluations else [])


def _build_methods(record: ScreenRecord) -> Section:
    blocks: list[Block] = [
        Snippet("methods.txt", describe_methods(record)),
        Snippet("citation.bib", format_citations(record)),
    ]
    return Section("Methods and citation", blocks)


def _build_probes(result: Result) -> Section:
    rows = [
        [
            probe.question.removesuffix(FORMAT_INSTRUCTION),
            describe_rates(probe, result.labels),
            describe_rule(probe, result.labels),
            *_format_scores(probe),
        ]
        for probe in result.probes
    ]
    if not rows:
        return Section("The best probes", [Paragraph("No question did better than chance.")])
    caption = "Accuracy is the rule's, in sample, and is biased upwards by selection; shrunk corrects for that."
    if result.read == "probabilities":
        caption += " The answer shown is a common name, with its mean probabilities. A rarer token may score higher."
    table = Table("probes", ["question", "answer", "rule", *_SCORE_HEADINGS], rows)
    return Section("The best probes", [table, Paragraph(caption, "quiet")])


def _build_source_rates(result: Result) -> Section:
    sources = result.sources
    names = (f"{source.name} ({source.label}{', held out' * source.held_out})" for source in sources)
    headings = ["question", "answer", *names]
    rows = [
        [
            probe.question.removesuffix(FORMAT_INSTRUCTION),
            probe.answer,
            *(format_percent(probe.source_rates.get(source.name)) for source in sources),
        ]
        for probe in result.probes
    ]
    caption = (
        "A probe that follows the label has similar rates in all of a label's sources. These probes were selected on "
        "the screened sources, which exaggerates the differences there."
        + " A held-out source is asked only the detector's questions."
        * any(source.held_out for source in sources)
    )
    title = "Every probe's rates" * (len(sources) > _MAX_RATE_COLUMNS)
    blocks: list[Block] = [*plots.plot_answer_rates(result)[1:], Table("rates", headings, rows, collapsed_title=title)]
    return Section("Answer rates by source", [*blocks, Paragraph(caption, "quiet")] if rows else [])


def _build_sources(result: Result) -> Section:
    sources, tested_counts = result.sources, Counter(prediction.source for prediction in result.tested)
    columns = {
        "source": [source.name + " (held out)" * source.held_out for source in sources],
        "label": [source.label for source in sources],
        "transcripts": [str(source.transcripts) for source in sources],
        "tested": [str(tested_counts[source.name]) for source in sources],
        "right": [format_percent(source.recall) for source in sources],
        "right when left out": [format_percent(source.left_out_recall) for source in sources],
        "missing readings": [format_reasons(source.missing) for source in sources],
    }
    table = Table("sources", list(columns), list(zip(*columns.values(), strict=True)))
    return Section("Sources", [table.drop_empty_columns()])


def _build_null_comparison(result: Result) -> Section:
    caption = f"The null is measured on the {result.null.transcripts:,} transcripts that were asked every question."
    ensembles = [plots.plot_ensembles(result.ensembles)] if result.ensembles else []
    if result.has_any_signal and not any(question.significant for question in result.questions):
        caption += (
            " Significance tests each question alone with Bonferroni's correction, so it requires more transcripts."
        )
    blocks: list[Block] = [
        plots.plot_null_curve(result.null, len(result.questions)),
        *ensembles,
        Paragraph(caption, "quiet"),
    ]
    return Section("Single questions and ensembles", blocks)


def _build_calibration(result: Result) -> Section:
    if not (splits := plots.group_predictions(result)):
        return Section("", [])
    if result.recipe == "paper":
        method = "The paper's recipe does not calibrate."
    elif result.new_sources and result.new_sources.mean:
        method = "They are calibrated on sources left out, so they are conservative on the screened sources."
    else:
        method = "They are calibrated on the cross-validated scores, and hold for the screened sources only."
    caption = Paragraph(f"Probabilities assume that the two labels are equally likely. {method}", "quiet")
    return Section(
        "ROC and calibration", [plots.plot_roc(splits, result), plots.plot_calibration(splits, result), caption]
    )


def _build_errors(result: Result, transcripts: Mapping[str, Transcript]) -> Section:
    def compute_error(prediction: Prediction) -> float:
        return abs((prediction.label == result.labels[0]) - prediction.probability)

    errors = sorted((row for row in result.tested if compute_error(row) > 0.5), key=compute_error, reverse=True)
    rows = [
        [
            error.source,
            error.label,
            Number.from_value(error.probability),
            format_excerpt(transcripts[error.digest]),
            error.id,
        ]
        for error in errors[:_MAX_ERRORS_SHOWN]
    ]
    table = Table("mistakes", ["source", "label", f"P({result.labels[0]})", "excerpt", "id"], rows, ["excerpt", "id"])
    count = f"The detector misclassified {len(errors):,} of {pluralize(len(result.tested), 'tested transcript')}."
    return Section("The most confident mistakes", [Paragraph(count), table] if result.tested else [])


def _build_appendix(result: Result) -> Section:
    headings = ["question", "status", "transcripts", *_SCORE_HEADINGS]
    rows = [
        [question.text, question.status, str(question.transcripts), *_format_scores(question)]
        for question in result.questions
    ]
    table = Table("questions", headings, rows, collapsed_title=f"All {pluralize(len(rows), 'question')}")
    return Section("Notes", [*map(Paragraph, result.notes), table])


def _format_scores(scored: Question | TopProbe) -> list[str]:
    return [
        Number.from_value(scored.accuracy),
        Number.from_value(scored.shrunk_accuracy),
        "yes" if scored.significant else "no",
    ]
