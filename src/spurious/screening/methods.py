"""A screen's methods paragraph and citations, to paste into a paper. docs/method.md has the procedures in full."""

from collections.abc import Iterator
from importlib.metadata import version

from spurious.models.assistant_prefill import FORMAT_INSTRUCTION
from spurious.models.hosted.providers import PROVIDERS
from spurious.models.hosted.request_options import RequestOptions
from spurious.models.protocol import Identity
from spurious.screening.headline import find_strongest_baseline
from spurious.screening.record import ScreenRecord
from spurious.screening.result import Result
from spurious.text import pluralize

_ACTIONS = {"drop": "removed", "keep": "kept", "replace": "replaced with one fixed prompt"}
_METHOD_CITATION = """@misc{zhong2026spurious,
  author = {Zhong, Ziqian},
  title = {Spurious probes as a black-box alternative to activation probing},
  year = {2026},
  howpublished = {LessWrong},
  url = {https://www.lesswrong.com/posts/gZh6txHhp8sm832sE/spurious-probes-as-a-black-box-alternative-to-activation},
}"""


def describe_methods(record: ScreenRecord) -> str:
    parts = (_describe_model, _describe_data, _describe_detector, _describe_validation)
    return " ".join(sentence for describe in parts for sentence in describe(record))


def format_citations(record: ScreenRecord) -> str:
    """Return BibTeX entries for the method and for this software."""
    return f"""{_METHOD_CITATION}

@software{{spurious,
  author = {{{{The spurious maintainers}}}},
  title = {{spurious}},
  version = {{{record.version or version("spurious")}}},
}}"""


def _describe_model(record: ScreenRecord) -> Iterator[str]:
    identity, config = record.detector.model, record.config
    yield (
        f"We screened {identity.spec}{_describe_revision(identity)} for spurious probes (Zhong, 2026), using spurious "
        f'{record.version or "(version not recorded)"} with the "{config.recipe}" recipe and seed {config.seed}.'
    )
    measure = "sampled its answer" if identity.read == "sample" else "read the probabilities of its first token"
    prefill = str(identity.settings.get("lead_in") or "").strip()
    yield (
        f"We appended each question to a transcript as a new user turn, and {measure} at temperature "
        f"{identity.temperature:g}" + f', after the assistant prefill "{prefill}"' * bool(prefill) + "."
    )
    if any(question.text.endswith(FORMAT_INSTRUCTION) for question in record.result.questions):
        yield f'The instruction "{FORMAT_INSTRUCTION.strip()}" was appended to the questions.'
    if identity.spec.partition("/")[0] in PROVIDERS and identity.address:
        options = RequestOptions.model_validate(identity.settings)
        if options.reasoning_tokens:
            yield (
                f"The model reasoned before each answer, at {options.reasoning_effort} effort and for at most "
                f"{options.max_reasoning_tokens:,} tokens."
            )
        elif options.reasoning:
            yield "Reasoning was switched off."
        if identity.read == "sample" and options.sampling in ("", "nucleus"):
            yield f"Any top-k{' or top-p' * (not options.sampling)} default of the server was not overridden."


def _describe_revision(identity: Identity) -> str:
    """A server's address is omitted, since it may be private."""
    if identity.address:
        served_as = identity.weights.partition(", served as ")[2]
        details = [f"served as {served_as}"] * bool(served_as)
    elif "@" in identity.weights:
        details = [f"weights {identity.weights.replace(identity.spec.partition('/')[2] + '@', 'at revision ')}"]
    else:
        details = [identity.weights] * bool(identity.weights)
    if dtype := identity.settings.get("dtype"):
        details.append(f"dtype {dtype}")
    return f" ({', '.join(details)})" * bool(details)


def _describe_data(record: ScreenRecord) -> Iterator[str]:
    result, preparation = record.result, record.detector.preparation
    yield f"We sampled up to {record.config.per_source:,} transcripts from each source: {_list_sources(result, False)}."
    if held_out := _list_sources(result, True):
        yield f"We held out {held_out}."
    neutral = ", and transcripts without one were given a neutral one" * preparation.neutral_system_prompts
    yield (
        f"System prompts were {_ACTIONS[preparation.system]}{neutral}."
        + " An earlier screen without system prompts had found no signal." * result.neutral_system_prompts
    )
    yield (
        f"Logged reasoning was {_ACTIONS[preparation.reasoning]}, and transcripts were limited to "
        f"{preparation.max_tokens:,} tokens of four bytes, which truncated {result.truncated:,} of "
        f"{len(record.transcripts):,}."
    )
    if missing_count := sum(sum(source.missing.values()) for source in result.sources):
        total = sum(source.readings for source in result.sources)
        yield f"{missing_count:,} of {total:,} responses had no usable answer, and were treated as missing."


def _list_sources(result: Result, held_out: bool) -> str:
    lists = {
        label: ", ".join(
            f"{source.name} (n = {source.transcripts:,})"
            for source in result.sources
            if (source.label, source.held_out) == (label, held_out)
        )
        for label in result.labels
    }
    return "; ".join(f'{names} for "{label}"' for label, names in lists.items() if names)


def _describe_detector(record: ScreenRecord) -> Iterator[str]:
    config, detector, questions = record.config, record.detector, record.result.questions
    stopping = "in full"
    if dropped_count := sum(question.status == "dropped" for question in questions):
        rule = "successive halving"
        if config.target is not None:
            bound = "Clopper-Pearson bounds" if config.recipe == "paper" else "an exact sequential boundary"
            rule = f"{bound} at a target accuracy of {config.target:g}"
        stopping = f"with early stopping ({rule}), which dropped {dropped_count:,}"
    yield f"We screened {pluralize(len(questions), 'question')} {stopping}."
    if config.recipe == "paper":
        classifier = "a logistic regression (C = 0.3, balanced class weights) on the rates of the most common answers"
    elif detector.model.read == "sample":
        classifier = "a linear classifier that weights each sampled answer by its shrunk log odds ratio"
    else:
        classifier = "a ridge discriminant on the log-probabilities of the most probable first tokens"
        classifier += ", conditional on an answer being given" * (detector.feature_definition == "conditional")
    yield (
        f"The detector is {classifier}, with {pluralize(len(detector.probes), 'question')} and "
        f"{pluralize(len(detector.cells), 'call')} per transcript."
    )
    test = "Fisher's exact test" if detector.model.read == "sample" else "the Mann-Whitney test"
    yield (
        f"By {test} on one transcript per task, with Bonferroni's correction over answers and questions at 0.05, "
        f"{sum(question.significant for question in questions):,} differed between the labels in these sources."
    )


def _describe_validation(record: ScreenRecord) -> Iterator[str]:
    result = record.result
    if not (headline := result.headline):
        cause = "had responses" if result.untested else "were left"
        yield f"Too few independent transcripts {cause} to test the detector."
        return
    yield "No task was on both sides of a split, and no tested transcript influenced its fold's questions."
    sources = {facts.source for facts in record.transcripts}
    if len(families := {facts.family or facts.source for facts in record.transcripts}) < len(sources):
        yield f"The sources form {len(families):,} families, each of which was left out and counted as one source."
    methods = {
        "leave-one-source-out": ("Leave-one-source-out", "t interval over sources"),
        "held-out": ("Held-out", "Clopper-Pearson over tasks"),
        "cross-validated": (f"Cross-validated ({len(record.folds)} folds, same sources)", "Clopper-Pearson over tasks"),
    }
    for split_name, evaluation in result.evaluations.items():
        (title, interval), baseline = methods[split_name], find_strongest_baseline(evaluation)
        yield (
            f"{title} balanced accuracy was {evaluation.accuracy:.2f} (95% CI {evaluation.low:.2f} to "
            f"{evaluation.high:.2f}, {interval}; AUC {evaluation.auc:.2f}; n = {evaluation.transcripts:,}), against "
            f"{evaluation.baselines[baseline]:.2f} for the strongest baseline, {baseline}."
        )
    yield f"The baselines were logistic regressions on each of {', '.join(headline.baselines)}, with the same splits."
