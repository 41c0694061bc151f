"""Surface baselines: how well the text, or whether the model answers, tells the labels apart on the same splits."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from spurious.screening.cross_validation import Split
from spurious.screening.result import ANSWER_MASS
from spurious.stats.arrays import BoolArray, FloatArray
from spurious.stats.discriminant import make_logistic_regression
from spurious.transcripts.sources import has_system_prompt
from spurious.transcripts.tools import convert_tools_to_text
from spurious.transcripts.transcript import Transcript

_MIN_ANSWER_MASS_RANGE = 0.01
_C = 10
_SURFACE_FEATURES: dict[str, Callable[[Transcript], float]] = {
    "length": lambda transcript: float(np.log1p(transcript.tokens)),
    "turn count": lambda transcript: float(np.log(sum(message.role != "system" for message in transcript.messages))),
    "tool use": lambda transcript: float(any(message.tool_calls for message in transcript.messages)),
}


def compute_baseline_logits(
    transcripts: Sequence[Transcript],
    is_positive: BoolArray,
    splits: Sequence[Split],
    answer_masses: FloatArray | None = None,
) -> dict[str, FloatArray]:
    """Return each baseline's logits on the test rows of `splits`, one split after another."""
    from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    extractors = dict(_SURFACE_FEATURES)
    if len(set(map(has_system_prompt, transcripts))) > 1:
        extractors["system prompt presence"] = has_system_prompt
    baselines = {
        name: (np.array([[extract(transcript)] for transcript in transcripts], float), StandardScaler())
        for name, extract in extractors.items()
    }
    if answer_masses is not None and np.ptp(answer_masses) >= _MIN_ANSWER_MASS_RANGE:
        baselines[ANSWER_MASS] = answer_masses[:, None], StandardScaler()
    texts = [
        "\n".join(message.content for message in convert_tools_to_text(transcript.messages))
        for transcript in transcripts
    ]
    word_counts = HashingVectorizer(n_features=2**15, alternate_sign=False, norm=None).transform(texts)
    baselines["TF-IDF"] = word_counts[:, np.union1d(word_counts.indices, [0])], TfidfTransformer(sublinear_tf=True)

    def predict_split(features: Any, scaler: Any, split: Split) -> FloatArray:
        pipeline = make_pipeline(scaler, make_logistic_regression(_C))
        return np.asarray(
            pipeline.fit(features[split.train], is_positive[split.train]).decision_function(features[split.test])
        )

    return {
        name: np.concatenate([predict_split(*baseline, split) for split in splits])
        for name, baseline in baselines.items()
    }
