"""The recall of each class and each predicate."""

from collections.abc import Sequence

from data.vocabulary import Vocabulary
from visrel.metrics.evaluator import Breakdown
from visrel.metrics.report import LabelScores
from visrel.recall.matching import Recall


def compute_recall_breakdown(
    vocabulary: Vocabulary, recalls: dict[str, Recall], baseline_recalls: dict[str, Recall]
) -> Breakdown:
    """`recalls` and `baseline_recalls` map task names to recalls of the same ground truth.

    A class's triplets are those that have it as their subject, their object or both.
    """

    def compute_label_scores(names: Sequence[str], columns: list[int]) -> dict[str, LabelScores]:
        scores: dict[str, LabelScores] = {}
        for task, recall in recalls.items():
            for label, (count, values) in recall.compute_label_metrics(columns, f"{task}/").items():
                scores.setdefault(names[label], LabelScores(count, {})).metrics.update(values)
        for task, recall in baseline_recalls.items():
            for label, (_, values) in recall.compute_label_metrics(columns, f"{task}/").items():
                scores[names[label]].baseline.update(values)
        return scores

    return Breakdown(
        compute_label_scores(vocabulary.objects, [0, 2]),
        compute_label_scores(vocabulary.predicates, [1]),
    )
