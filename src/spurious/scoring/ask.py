"""`spurious.ask`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from spurious.arguments import PathLike, parse_preparation, parse_source_list, require_choice, require_range
from spurious.errors import InputError
from spurious.files import write_atomically
from spurious.hashes import hash_strings
from spurious.inference.cache import QueryBatch, ResponseCache, merge_queries
from spurious.inference.context import truncate_to_context
from spurious.inference.estimate import Estimate, estimate_cost
from spurious.inference.job import Job, run_job
from spurious.inference.options import InferenceOptions, parse_budget
from spurious.inference.session import Session
from spurious.models.protocol import Cell, Model, OutputMode
from spurious.questions.pool import parse_question_list
from spurious.scoring.answer_rates import NO_CONTEXT, load_replies, summarize_replies
from spurious.scoring.ask_result import Answers
from spurious.scoring.inputs import reads_stdin
from spurious.scoring.setup import open_model_directory
from spurious.transcripts.preprocessing import PreprocessingConfig, ReasoningChoice
from spurious.transcripts.sampling import RankedSources, Sample, rank_source
from spurious.transcripts.sources import Source, has_system_prompt, read_transcripts, validate_source_paths
from spurious.transcripts.transcript import Transcript

_QUESTION_SUFFIXES = ("", ".txt", ".md", ".yaml", ".yml")  # A JSON or CSV file may be a log, given first by mistake.
_MAX_SAMPLES = 1000
_MAX_FEW_CELLS = 32
_MAX_NO_CONTEXT_SAMPLES = 200


def ask(
    questions: str | os.PathLike[str] | Sequence[str],
    transcripts: Any = (),
    *,
    model: str | Model,
    samples: int = 4,
    per_source: int = 30,
    seed: int = 0,
    read: OutputMode = "sample",
    temperature: float = 1.0,
    system: PathLike = "auto",
    max_tokens: int = 6000,
    reasoning: ReasoningChoice = "drop",
    mask: bool = True,
    out: PathLike | None = None,
    **options: Unpack[InferenceOptions],
) -> Answers | Estimate:
    """Ask questions after transcripts and with no context, and give each source's answer rates.

    Args:
        questions: One question, a list of them, or the path of a text or YAML file of them.
        transcripts: A path, a `Source`, a list of those, or a list of conversations. Labels are optional.
        model: A model spec such as "openai/NAME" or "hf/ID", or a `Model`.
        samples: The number of replies to sample after each transcript.
        per_source: The number of transcripts to draw from each source.
        seed: The seed of that draw.
        read: Whether to sample whole answers, or to read the probabilities of first tokens.
        temperature: The sampling temperature.
        system: "auto", "drop", "keep", or a file that replaces every system prompt. "auto" drops them if only some
            sources have them.
        max_tokens: The length to which transcripts are cut.
        reasoning: "keep" shows the model the reasoning that a log holds.
        mask: Replace secrets in every text input with a placeholder.
        out: The directory for responses and `answers.html`. By default it is in the user's cache.
        **options: The connection and budget flags, such as `base_url`, `budget` and `dry_run`.

    Returns:
        The `Answers`, or an `Estimate` for a dry run.

    Raises:
        InputError: An argument or a file cannot be used.
        Stopped: The run ended early with its work saved. The same call again resumes.
    """
    parse_budget(options)
    require_choice("--read", read, OutputMode)
    require_range("--samples", samples, 1, _MAX_SAMPLES)
    require_range("--per-source", per_source, 1, 10**7)
    texts = _parse_questions(questions, mask)
    preparation = parse_preparation("keep" if system == "auto" else system, max_tokens, mask, reasoning)
    drawn = _draw_samples(parse_source_list(transcripts), per_source, seed, mask, preparation, system == "auto")
    opened_model, directory = open_model_directory(
        model,
        "ask",
        out,
        options,
        read=read,
        temperature=temperature,
        has_few_cells=samples * len(texts) <= _MAX_FEW_CELLS,
    )
    sources = [
        [truncate_to_context(opened_model, transcript) for transcript in sample.transcripts]
        for sample in drawn.values()
    ]
    notes = [f"{name}: {note}" for name, sample in drawn.items() for note in sample.notes]
    # With no context, there are as many replies as after the largest source.
    reply_count = samples * max(map(len, sources), default=per_source)
    sample_counts = [max(samples, min(reply_count, _MAX_NO_CONTEXT_SAMPLES)), *[samples] * len(sources)]
    sources.insert(0, [Transcript(NO_CONTEXT, (), NO_CONTEXT)])

    def list_queries(output_mode: OutputMode) -> list[QueryBatch]:
        cells = (
            [Cell(text, index) for text in texts for index in range(count if output_mode == "sample" else 1)]
            for count in sample_counts
        )
        return [[(row, own_cells) for row in rows] for rows, own_cells in zip(sources, cells, strict=True)]

    def merge_sources(cache: ResponseCache) -> QueryBatch:
        return merge_queries(query for queries in list_queries(cache.identity.read) for query in queries)

    def estimate_queries(model: Model, cache: ResponseCache) -> Estimate:
        estimate = estimate_cost(model, cache.count_uncached(merge_sources(cache)), texts)
        return replace(estimate, transcripts=sum(map(len, sources[1:])))

    def compute_answers(session: Session) -> Answers:
        cache = session.cache
        cache.fetch(merge_sources(cache))
        replies = [load_replies(cache, queries) for queries in list_queries(cache.identity.read)]
        answers = Answers(
            model=cache.identity.spec,
            read=cache.identity.read,
            questions=texts,
            sources=summarize_replies(texts, replies, cache.identity.read),
            replies=[reply for source_replies in replies for reply in source_replies],
            calls=sum(map(len, replies)),
            new_calls=session.new_call_count,
            dollars=session.cost_usd,
            notes=notes,
            page=directory / "answers.html",
        )
        write_atomically(answers.page, answers.report().to_html())
        return answers

    rows = [transcript for source in sources for transcript in source]
    # The directory is shared, so the job's name keeps one request's budget apart from another's.
    name = f"ask {hash_strings([*texts, *(row.digest for row in rows)])}"
    return run_job(Job(name, opened_model, directory, rows, estimate_queries, compute_answers, notes), options)


def _parse_questions(questions: str | os.PathLike[str] | Sequence[str], mask: bool) -> list[str]:
    """A mistyped path must not be sent to a model as a question."""
    texts = []
    for item in [questions] if isinstance(questions, str | os.PathLike) else questions:
        if not isinstance(item, str | os.PathLike):
            raise InputError(f"A question is a string or a path, not {type(item).__name__}.")
        text = os.fspath(item)
        is_one_word = len(text.split()) == 1
        looks_like_path = is_one_word and (os.sep in text or Path(text).suffix[1:].isalnum())
        if not isinstance(item, str) or looks_like_path or os.path.isfile(text):  # noqa: PTH113 (long text raises)
            if Path(text).is_dir() or Path(text).suffix not in _QUESTION_SUFFIXES:
                raise InputError(
                    f'"{text}" is not a question or a .txt or .yaml file of questions. Give the question first.'
                )
            texts += parse_question_list(Path(text), mask)
        else:
            texts.append(text)
    return parse_question_list(texts, mask)


def _draw_samples(
    sources: Sequence[Source],
    per_source: int,
    seed: int,
    mask: bool,
    preparation: PreprocessingConfig,
    is_system_automatic: bool,
) -> dict[str, Sample]:
    """Draw from each source as a screen does, but without its requirements on labels and sizes."""
    rankings = {}
    for source in validate_source_paths([Source([], name=NO_CONTEXT), *sources])[1:]:
        piped = read_transcripts(source, mask=False) if reads_stdin([source]) else None  # Ranking can read twice.
        ranking = rank_source(replace(source, data=piped) if piped else source, seed, per_source)
        for skipped in piped.skipped if piped else ():
            ranking.skips.add(skipped)
        rankings[str(source.name)] = RankedSources([ranking], 0, per_source, mask)
    samples = {name: ranked.draw_sample(preparation) for name, ranked in rankings.items()}
    rates = [sum(map(has_system_prompt, sample.transcripts)) / len(sample.transcripts) for sample in samples.values()]
    if is_system_automatic and rates and min(rates) < max(rates) / 2:
        return {name: ranked.draw_sample(replace(preparation, system="drop")) for name, ranked in rankings.items()}
    return samples
