"""A screen's result in sentences, for the terminal and the report."""

from collections.abc import Iterator

from spurious.reporting.blocks import Metric, Number, Table, format_percent, format_usd
from spurious.screening.result import ANSWER_MASS, Evaluation, Result, TopProbe
from spurious.stats import MIN_SOURCES_PER_CLASS

_INTERVAL_SCOPES = {
    "leave-one-source-out": "the mean over new sources",
    "held-out": "new transcripts of the held-out sources",
    "cross-validated": "new transcripts of the same sources",
}


def describe_headline(result: Result, has_accuracy: bool = True) -> str:
    """Without `has_accuracy`, the figure is left to the metrics that follow."""
    contrast = '"{}" from "{}"'.format(*result.labels)
    if not result.evaluations:
        if result.untested:
            return f"Not tested: {_describe_untested(result)}, so the detector's accuracy is unknown."
        return "Too few independent transcripts were left to test the detector, so its accuracy is unknown."
    split_name, headline = next(iter(result.evaluations.items()))
    accuracy_text = has_accuracy * (
        f": {split_name} balanced accuracy {headline.accuracy:.2f} (95% CI {headline.low:.2f} to {headline.high:.2f})"
    )
    scope = "in these sources only" if split_name == "cross-validated" else "on sources that it was not fitted on"
    if not headline.is_above_chance:
        has_evidence = result.has_any_signal or any(question.significant for question in result.questions)
        scope = "" if split_name == "cross-validated" else f" {scope}"
        outcome = "Not shown" if has_evidence else "Nothing found"
        if result.max_missing_rate > 0.5:
            outcome = f"Not tested, since {result.max_missing_rate:.0%} of one label's responses are missing"
        elif result.truncated:
            outcome += f" in the text that was read ({result.truncated:,} transcripts were cut at --max-tokens)"
        return f"{outcome}: the detector does not clearly tell {contrast}{scope}{accuracy_text}."
    scope = scope.replace("it was", "the detector was")
    if result.neutral_system_prompts:
        scope += ", once it sees their system prompts (neutral ones where there were none)"
    sentence = f"The model's answers tell {contrast} {scope}{accuracy_text}"
    if baseline := headline.matching_baseline:
        name = "whether the model answers at all" if baseline == ANSWER_MASS else f"with no model, {baseline}"
        sentence += f", but {name} does as well ({headline.baselines[baseline]:.2f})"
    if (recall := result.failed_holdout_recall) is not None:
        sentence += f". But the detector fails on the held-out sources: recall {format_percent(recall)}"
    return f"{sentence}."


def find_strongest_baseline(evaluation: Evaluation) -> str:
    return max(evaluation.baselines, key=evaluation.baselines.__getitem__)


def list_metrics(result: Result) -> Iterator[Metric]:
    """The headline's accuracy, what it has to beat, and the other figures that a reader compares with it."""
    for index, (split_name, evaluation) in enumerate(result.evaluations.items()):
        interval = f"95% CI {evaluation.low:.2f} to {evaluation.high:.2f}"
        baseline = f"{evaluation.baselines[name := find_strongest_baseline(evaluation)]:.2f}"
        detail = f"{interval}; {name} has {baseline}" if index else interval
        yield Metric(f"{split_name.capitalize()} accuracy", f"{evaluation.accuracy:.2f}", detail)
        if not index:
            yield Metric("Strongest baseline", baseline, f"{name}, on the same split")
    significant_count = sum(question.significant for question in result.questions)
    dropped_count = sum(question.status == "dropped" for question in result.questions)
    detail = f"of {len(result.questions):,}" + f"; {dropped_count:,} dropped early" * bool(dropped_count)
    yield Metric("Significant questions", f"{significant_count:,}", detail)


def build_accuracy_table(result: Result) -> Table:
    rows = [
        [
            split_name,
            *map(Number.from_value, (evaluation.accuracy, evaluation.low, evaluation.high, evaluation.auc)),
            f"{evaluation.transcripts:,}",
            f"{(name := find_strongest_baseline(evaluation))} {evaluation.baselines[name]:.2f}",
        ]
        for split_name, evaluation in result.evaluations.items()
    ]
    return Table("accuracy", ["split", "accuracy", "95% low", "95% high", "AUC", "tested", "strongest baseline"], rows)


def describe_interval_scopes(result: Result) -> str:
    scopes = "; ".join(f"{name}, {_INTERVAL_SCOPES[name]}" for name in result.evaluations)
    return f"What the intervals cover: {scopes}."


def describe_findings(result: Result) -> Iterator[str]:
    """The limits of the headline, and what to do about them."""
    if result.untested and not result.evaluations:
        yield "What would help: a model that answers after these transcripts, or other sources."
        return
    if result.untested:
        yield f"One split was not tested: {_describe_untested(result)}."
    if new_sources := result.new_sources:
        # A result of format 1 has no confidence interval, and its prediction interval can exclude its mean.
        mean = "" if new_sources.mean else f"Leave-one-source-out balanced accuracy: {new_sources.accuracy:.2f}. "
        low, high = min(new_sources.low, new_sources.accuracy), max(new_sources.high, new_sources.accuracy)
        yield f"{mean}On one new source under each label, expect {low:.2f} to {high:.2f} (95% prediction interval)."
    elif result.cross_validated:
        yield (
            "The detector and its probabilities hold for these sources only: a claim about new sources requires "
            f"{MIN_SOURCES_PER_CLASS} or more under each label."
        )
    if result.has_any_signal and (misclassified := ", ".join(_list_misclassified_sources(result))):
        yield f"These sources are mostly classified as the other label: {misclassified}."
    if not result.has_any_signal:
        others = ", a lower --temperature, or a model that gives probabilities"
        alternatives = others if result.read == "sample" else " or --questions"
        yield f"What would help: more transcripts (--per-source){alternatives}."
    elif not (result.headline and result.headline.is_above_chance):
        yield "What would help: more sources under each label."


def describe_labels_and_cost(result: Result) -> str:
    labels = " ".join(f'"{label}" means {_list_sources(result, label)}.' for label in result.labels)
    hit_rate = f", {result.cache_hit_rate:.0%} of prompt tokens cached" if result.cache_hit_rate else ""
    return f"{labels} {result.calls:,} calls, {format_usd(result.dollars)}{hit_rate}."


def describe_rates(probe: TopProbe, labels: tuple[str, str]) -> str:
    return f"{probe.answer}: " + ", ".join(f"{format_percent(probe.rates[label])} after {label}" for label in labels)


def describe_rule(probe: TopProbe, labels: tuple[str, str]) -> str:
    if (rule := probe.rule) is None:
        return ""
    if rule.threshold is None:
        return f"means {rule.label}"
    match_rates = ", ".join(f"{rule.match_rates[label]:.0%} of {label}" for label in labels)
    return f"above {100 * rule.threshold:.3g}% means {rule.label} ({match_rates})"


def _describe_untested(result: Result) -> str:
    return f"responses are missing for most {' and '.join(result.untested)} transcripts of a label"


def _list_misclassified_sources(result: Result) -> Iterator[str]:
    for source in result.sources:
        is_left_out = source.left_out_recall is not None
        recall = source.left_out_recall if is_left_out else source.recall
        if recall is not None and recall < 0.5:
            yield f"{source.name} (recall {format_percent(recall)}{' when left out' * is_left_out})"


def _list_sources(result: Result, label: str) -> str:
    return ", ".join(
        source.name + " (held out)" * source.held_out for source in result.sources if source.label == label
    )
