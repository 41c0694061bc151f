"""Which system prompts a screen shows the model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from spurious.errors import InputError
from spurious.inference.store import Store
from spurious.transcripts.preprocessing import PreprocessingConfig
from spurious.transcripts.sampling import RankedSources, Sample
from spurious.transcripts.sources import has_system_prompt
from spurious.transcripts.transcript import Transcript

MIN_GROUPS_PER_LABEL = 4
NOTHING_FOUND_NOTE = (
    "Replaced the missing system prompts with neutral ones and screened again, with system prompts shown. That found "
    "nothing either."
)


def draw_samples(ranked: RankedSources, preparation: PreprocessingConfig, is_automatic: bool) -> list[Sample]:
    """Return the samples to screen, in order, until one shows a signal.

    Automatically, system prompts are kept if both labels have them. Otherwise a detector would learn their presence, so
    they are dropped first, and then shown against neutral prompts.
    """
    if not is_automatic:
        return [_require_enough_groups(ranked.draw_sample(preparation))]
    with_prompts = ranked.draw_sample(replace(preparation, system="keep"))
    rates = _compute_system_prompt_rates(with_prompts.screening)
    if min(rates) >= max(rates) / 2:
        return [_require_enough_groups(with_prompts)]
    with_neutral = _require_enough_groups(
        ranked.draw_sample(replace(preparation, system="keep", neutral_system_prompts=True))
    )
    with suppress(InputError):  # The labels can differ in nothing but their system prompts.
        without_prompts = _require_enough_groups(ranked.draw_sample(replace(preparation, system="drop")))
        return [replace(without_prompts, shows_system_prompts=True), with_neutral]
    return [with_neutral]


def draw_format_1_sample(
    store: Store, ranked: RankedSources, preparation: PreprocessingConfig, is_automatic: bool
) -> Sample | None:
    """Return the sample under the settings of format 1, if most of it is in a run of that format."""
    digests = store.list_format_1_digests()
    if not digests:
        return None
    sample = ranked.draw_sample(replace(preparation, system_fraction=0.5))
    if 2 * sum(transcript.digest in digests for transcript in sample.screening) <= len(sample.screening):
        return None
    note = "This run has format 1 settings, and continues with them. For the current defaults, add --system auto."
    return replace(_require_enough_groups(sample), shows_system_prompts=is_automatic, notes=(*sample.notes, note))


def _compute_system_prompt_rates(transcripts: Sequence[Transcript]) -> list[float]:
    by_label: dict[str | None, list[bool]] = {}
    for transcript in transcripts:
        by_label.setdefault(transcript.label, []).append(has_system_prompt(transcript))
    return [sum(flags) / len(flags) for flags in by_label.values()]


def _require_enough_groups(sample: Sample) -> Sample:
    for label in dict.fromkeys(transcript.label for transcript in sample.screening):
        groups = {transcript.group for transcript in sample.screening if transcript.label == label}
        if len(groups) < MIN_GROUPS_PER_LABEL:
            raise InputError(
                f'The label "{label}" has {len(groups)} independent transcripts, and a screen requires '
                f"{MIN_GROUPS_PER_LABEL}. Runs of one task or prompt count as one. Add more, or raise --per-source."
            )
    return sample
