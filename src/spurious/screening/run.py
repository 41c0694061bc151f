"""A completed screen in its directory, and the files that derive from it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import BaseModel
from pydantic_core import to_json

from spurious.arguments import PathLike
from spurious.detector.detector import FILE_NAME as DETECTOR_FILE
from spurious.detector.detector import Detector
from spurious.errors import InputError
from spurious.files import write_atomically
from spurious.inference.cache import ResponseCache
from spurious.inference.matrix import ResponseMatrix
from spurious.inference.migration import FORMAT_1_SCREEN
from spurious.inference.store import FILE_NAME, open_store
from spurious.reporting.html import SavedPage, append_input_hash
from spurious.screening.record import ScreenRecord
from spurious.screening.result import Result, TopProbe
from spurious.stats.arrays import BoolArray, StringArray
from spurious.transcripts.transcript import Transcript

if TYPE_CHECKING:
    from spurious.reporting.report import Report

REPORT_FILE = "report.html"
# The studies that a report shows, in order. They are in a higher layer and slow to import, so they are named as text.
_STUDY_TYPES = {
    "audit": "spurious.studies.audit.result:Audit",
    "track": "spurious.studies.track_result:Track",
    "toy": "spurious.studies.toy.results:ToyFit",
    "whitebox": "spurious.studies.whitebox.whitebox:Whitebox",
    "chameleon": "spurious.studies.chameleon.results:ChameleonTest",
}


class _AnyStudy(BaseModel, extra="allow"):
    """Any study's result, read without importing its type."""

    verdict: str | None = None


@dataclass(frozen=True)
class Run:
    """A completed screen.

    Attributes:
        folder: The run directory.
        record: The screen's immutable facts.
    """

    folder: Path
    record: ScreenRecord = field(repr=False)
    _unsaved_settings: Mapping[str, Any] = field(default_factory=dict, repr=False)  # of a read-only format 1 run

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Self:
        """Open the latest completed screen of a run directory. A format 1 run is migrated, if it is writable.

        Args:
            folder: The run directory.

        Returns:
            The run.

        Raises:
            InputError: The directory holds no completed screen, is damaged, or has a newer format.
        """
        directory = Path(folder).expanduser()
        if not (directory / FILE_NAME).is_file():
            raise InputError(f"{directory} is not a run directory: it has no {FILE_NAME}.")
        with open_store(directory, read_only=True) as store:
            if record := ScreenRecord.load_current(store):
                return cls(directory, record)
            if not store.list_settings(FORMAT_1_SCREEN):
                raise InputError(f"{directory} has no completed screen. Run the same screen command to resume it.")
            from spurious.screening.migration import convert_finished_screen, migrate_finished_screen

            is_writable = all(os.access(path, os.W_OK) for path in (directory, directory / FILE_NAME))
            if not is_writable and (converted := convert_finished_screen(store)):
                return cls(directory, *converted)
        with open_store(directory) as store:
            migrate_finished_screen(store)
        return cls.open(directory)

    @property
    def result(self) -> Result:
        return self.record.result

    @property
    def detector(self) -> Detector:
        """The detector, with the verdict of its audit if it has had one."""
        detector, audit = self.record.detector, self.load_study("audit", _AnyStudy)
        origin = detector.origin.model_copy(update={"verdict": audit.verdict if audit else None})
        return detector.model_copy(update={"origin": origin})

    @property
    def probes(self) -> list[TopProbe]:
        return self.result.probes

    @property
    def methods(self) -> str:
        """A paragraph for a paper, with the model, settings, data, classifier, splits and tests of this screen."""
        from spurious.screening.methods import describe_methods

        return describe_methods(self.record)

    @cached_property
    def transcripts(self) -> list[Transcript]:
        """The screening transcripts and then the hold-out, as the model read them."""
        with open_store(self.folder, read_only=True) as store:
            return [facts.load_transcript(store) for facts in self.record.transcripts]

    @cached_property
    def screening_transcripts(self) -> list[Transcript]:
        return self.transcripts[: sum(source.transcripts for source in self.result.sources if not source.held_out)]

    @cached_property
    def is_positive(self) -> BoolArray:
        return np.array([facts.label == self.result.labels[0] for facts in self.record.transcripts])

    @cached_property
    def source_names(self) -> StringArray:
        return np.array([facts.source for facts in self.record.transcripts])

    @cached_property
    def grid(self) -> ResponseMatrix:
        """Every cached response to this screen's questions, with a row for each of `transcripts`."""
        identity, questions = self.record.detector.model, [question.text for question in self.result.questions]
        matrix = ResponseMatrix(self.transcripts, questions, identity.read, self.record.detector.feature_definition)
        with open_store(self.folder, read_only=True) as store:
            cache = ResponseCache(store, identity)
            for row, transcript in enumerate(self.transcripts):
                cells = sorted(cache.get_query_costs(transcript))
                matrix.load_row(
                    cache, row, (cell for cell in cells if cell.question in matrix.columns and not cell.prefill)
                )
        return matrix

    def load_study[Study: BaseModel](self, name: str, study_type: type[Study]) -> Study | None:
        """Return the saved result of a study of this screen. Studies of other screens in the directory are ignored."""
        if (unsaved := self._unsaved_settings.get(self.record.study_prefix + name)) is not None:
            return study_type.model_validate_json(to_json(unsaved))
        with open_store(self.folder, read_only=True) as store:
            return store.get_setting(self.record.study_prefix + name, study_type)

    def save_study[Study: BaseModel](self, name: str, result: Study) -> Study:
        with open_store(self.folder) as store:
            store.set_setting(self.record.study_prefix + name, result)
            # A `Run` can outlive its turn as the directory's latest screen, whose files must not be overwritten.
            current = ScreenRecord.load_current(store)
            if current and current.study_prefix == self.record.study_prefix:
                Run(self.folder, current).write_files()
        return result

    def report(self, excerpts: bool = True) -> "Report":  # noqa: UP037  # Unquoted, inspect.signature would fail.
        """Return the report of the screen and its studies. Without `excerpts`, it holds no transcript text."""
        from spurious.screening.report import build_report

        studies: list[Any] = [self.load_study(name, resolve_name(_STUDY_TYPES[name])) for name in self._load_studies()]
        return build_report(self.record, self.transcripts, [study.build_section() for study in studies], excerpts)

    def to_pandas(self, table: str = "questions") -> Any:
        """Return a table of the report as a data frame, such as "questions", "probes", "rates" or "sources"."""
        return self.report().get_data_frame(table)

    def write_files(self, excerpts: bool | None = None) -> None:
        """Write the files that derive from `run.sqlite`. By default, a report that has no excerpts stays so."""
        write_atomically(self.folder / DETECTOR_FILE, self.detector.model_dump_json(indent=1))
        write_atomically(self.folder / "result.json", self.result.model_dump_json(indent=1))
        old_page = SavedPage.read(self.folder / REPORT_FILE)
        excerpts = old_page.has_excerpts if excerpts is None else excerpts
        inputs = to_json([excerpts, self.result.model_copy(update={"new_calls": 0}), self._load_studies()])
        if not old_page.matches_inputs(inputs):
            write_atomically(self.folder / REPORT_FILE, append_input_hash(self.report(excerpts).to_html(), inputs))

    def _load_studies(self) -> dict[str, _AnyStudy]:
        return {name: study for name in _STUDY_TYPES if (study := self.load_study(name, _AnyStudy)) is not None}

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()


def open_run(run: Run | PathLike) -> Run:
    return run if isinstance(run, Run) else Run.open(run)


def report(run: Run | PathLike, *, excerpts: bool = True, export: PathLike | None = None) -> "Report":  # noqa: UP037
    """Write a run's report, result and detector again, from its `run.sqlite`.

    Args:
        run: A completed screen, or its directory.
        excerpts: Whether the report may quote transcripts.
        export: A directory for its tables as CSV, and its plots as SVG, PDF and PNG.

    Returns:
        The report.

    Raises:
        InputError: `run` is not a completed screen, or `export` cannot be written.
    """
    run = open_run(run)
    run.write_files(excerpts)
    built = run.report(excerpts)
    if export is not None:
        built.export(export)
    return built
