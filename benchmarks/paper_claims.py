"""The paper's claims about single probes, narrow sources, temperature and prompts, on a complete response matrix."""

from dataclasses import replace
from itertools import product

import numpy as np

from spurious.detector.fitting import PAPER_SAMPLE_COUNT, TrainingSet, fit_logistic_classifier, fit_logprob_classifier
from spurious.detector.redaction import LeakageFilter
from spurious.inference.matrix import ResponseMatrix
from spurious.stats.discriminant import fit_logistic
from spurious.stats.metrics import compute_accuracy_interval, compute_auc, compute_balanced_accuracy
from spurious.stats.rules import find_best_rule
from spurious.studies.audit.prompts import SYSTEM_PROMPTS
from spurious.studies.toy.fit import sample_matrix_answers
from spurious.studies.toy.model import compute_best_accuracies, compute_entropies, compute_survival_rates, count_answers
from spurious.transcripts.transcript import Message

TOP_QUESTION_COUNT = 10
REPEAT_COUNT = 10


class Claims:
    def __init__(self, run, matrix):
        self.matrix, self.rng = matrix, np.random.default_rng(0)
        self.sources = np.array([transcript.source for transcript in run.transcripts])
        self.positive = np.array([transcript.label == run.result.labels[0] for transcript in run.transcripts])
        is_held_out = np.isin(self.sources, [source.name for source in run.result.sources if source.held_out])
        self.train, self.test = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)

    def sample_matrix(self, temperature=1.0):
        """Return [questions, samples, transcripts]. Without probabilities, there is one sample."""
        sample_count, all_rows = (
            PAPER_SAMPLE_COUNT if self.matrix.output_mode == "probabilities" else 1,
            np.arange(len(self.positive)),
        )
        columns = np.arange(len(self.matrix.questions))
        answers = sample_matrix_answers(self.matrix, np.tile(all_rows, sample_count), columns, self.rng, temperature)
        return answers.reshape(len(columns), sample_count, -1)

    def evaluate_sampled_probes(self, temperature):
        """The paper's recipe, as the mean over several draws of the answers."""
        rows = []
        for _ in range(REPEAT_COUNT if self.matrix.output_mode == "probabilities" else 1):
            answers, labels = self.sample_matrix(temperature), self.positive[self.train]
            counts = count_answers(answers[:, 0, self.train], labels)
            shuffled = count_answers(answers[:, 0, self.train], self.rng.permutation(labels))
            best = [
                self._compute_frequencies(answers[column])
                for column in np.argsort(-compute_best_accuracies(counts))[:TOP_QUESTION_COUNT]
            ]
            rows.append(
                [
                    np.exp(np.median(compute_entropies(counts))),
                    *(
                        compute_survival_rates(compute_best_accuracies(values), [0.65])[0]
                        for values in (counts, shuffled)
                    ),
                    np.mean([self._evaluate_logits(self._predict_logistic(features))[0] for features in best[:3]]),
                    *self._evaluate_logits(self._predict_logistic(np.hstack(best))),
                ]
            )
        names = "perplexity", "reach .65", "shuffled", "best three, singly", "ten", "AUC", "low", "high"
        return dict(zip(names, np.mean(rows, axis=0).round(3).tolist(), strict=True))

    def evaluate_single_probes(self):
        """Return the accuracy of a single-question detector for each of the top ten questions."""
        ranked = self._rank_questions(self.train)
        return [
            round(
                self._evaluate_logits(
                    self._fit_classifier(self.train, [column]).compute_logits(self.matrix)[self.test]
                )[0],
                2,
            )
            for column in ranked
        ]

    def compare_source_diversity(self):
        """Held-out accuracy and AUC from one source a label, and from as many transcripts of them all."""
        names = [np.unique(self.sources[self.train][self.positive[self.train] == subset]) for subset in (True, False)]
        results = {"narrow": [], "diverse": []}
        for pair in product(*names):
            narrow = np.flatnonzero(np.isin(self.sources, pair))
            rows_by_class = (self.train[self.positive[self.train] == subset] for subset in (True, False))
            diverse = np.concatenate(
                [self.rng.choice(subset, len(narrow) // 2, replace=False) for subset in rows_by_class]
            )
            for name, rows in (("narrow", narrow), ("diverse", diverse)):
                results[name].append(
                    self._evaluate_logits(
                        self._fit_classifier(rows, self._rank_questions(rows)).compute_logits(self.matrix)[self.test]
                    )[:2]
                )
        return {
            name: {
                "mean": np.mean(metrics, 0).round(3).tolist(),
                "accuracies": sorted(round(pair[0], 2) for pair in metrics),
            }
            for name, metrics in results.items()
        }

    def prepare_prompt_variants(self):
        """The ten best questions' detector, and a matrix under each of the paper's prompts."""
        classifier = self._fit_classifier(self.train, self._rank_questions(self.train))
        rows, questions = self.test[::2], [probe.question for probe in classifier.probes]
        matrices = {}
        for name in (None, "evaluated", "deny", "deployed"):
            prompt = (Message("system", SYSTEM_PROMPTS[name]),) if name else ()
            transcripts = [
                replace(original := self.matrix.transcripts[row], messages=prompt + original.messages) for row in rows
            ]
            matrices[name or "none"] = ResponseMatrix(transcripts, questions, self.matrix.output_mode)
        return classifier, matrices, self.positive[rows]

    def _rank_questions(self, rows):
        columns = (
            self.matrix.get_first_sample_features(column)[1][rows] for column in range(len(self.matrix.questions))
        )
        scores = [rule.accuracy if (rule := find_best_rule(values, self.positive[rows])) else 0 for values in columns]
        return np.argsort(np.negative(scores), kind="stable")[:TOP_QUESTION_COUNT].tolist()

    def _fit_classifier(self, rows, shortlist):
        fit = fit_logprob_classifier if self.matrix.output_mode == "probabilities" else fit_logistic_classifier
        return fit(TrainingSet(self.matrix, rows, self.positive, LeakageFilter(self.matrix.transcripts)), shortlist)

    def _compute_frequencies(self, answers):
        top_answers = np.argsort(-np.bincount(answers[:, self.train].ravel() + 1, minlength=2)[1:])[:8]
        return (answers[..., None] == top_answers).mean(axis=0)

    def _predict_logistic(self, features):
        weights, intercept = fit_logistic(features[self.train], self.positive[self.train], 0.3)
        return features[self.test] @ weights + intercept

    def _evaluate_logits(self, logits):
        return compute_metrics(
            logits, self.positive[self.test], [self.matrix.transcripts[row].group for row in self.test]
        )


def compute_metrics(logits, positive, groups):
    """Accuracy, AUC, and the accuracy's 95% interval."""
    return (
        compute_balanced_accuracy(logits, positive),
        compute_auc(logits, positive),
        *compute_accuracy_interval(logits, positive, groups),
    )
