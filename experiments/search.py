"""`python -m experiments.search --data-dir datasets/vrd-photos/test`"""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from data.common.flags import REQUIRED, flag
from data.common.parallel import track_progress
from data.errors import InputError
from data.store import Store
from referring_relationships.retrieval.options import DEFAULT_SHORTLIST_SIZE
from visrel.inference.options import RunOptions
from visrel.metrics.average_precision import compute_average_precision
from visrel.startup import run_model_command

_MIN_IMAGE_COUNT = 3


@dataclass(frozen=True, kw_only=True)
class SearchEvaluationOptions(RunOptions):
    data_dir: Path = flag(REQUIRED, "a prepared split with images")
    cache: bool = flag(False, "cache the images' OWL-ViT tokens in the split's directory")


def compute_mean_average_precision(scores: np.ndarray, is_relevant: np.ndarray) -> dict[str, float]:
    """Takes `(num_queries, num_images)` arrays. Returns the mAP without and with interpolation."""
    hits = np.take_along_axis(is_relevant, np.argsort(-scores, axis=1, kind="stable"), axis=1)
    precisions = hits.cumsum(axis=1) / np.arange(1, hits.shape[1] + 1)
    interpolated = [compute_average_precision(row, row.sum()) for row in hits]
    return {
        "mAP": float(precisions.mean(axis=1, where=hits).mean()),
        "interpolated mAP": float(np.mean(interpolated)),
    }


def evaluate_search(**flags: Any) -> dict[str, dict[str, float]]:
    """Scores `search` on a split, with a query for each triplet that 3 or more images have.

    Takes the fields of `SearchEvaluationOptions`. Returns the metrics of `search` and of the
    baseline, which multiplies the best detection probabilities of the two names.
    """
    options = SearchEvaluationOptions.of(**flags)
    from scipy.special import expit

    from referring_relationships.query_parsing import ParsedQuery
    from referring_relationships.retrieval.network import load_search_run
    from referring_relationships.retrieval.ranking import EntryRanker
    from visrel.cache import FeatureCache
    from visrel.detector.owlvit.scorer import TEXT_SPEC
    from visrel.detector.owlvit.tokens import TOKEN_SPECS, get_token_encoder
    from visrel.inference.tracing import trace_function

    run = load_search_run(options.model_checkpoint, options.precision)
    store = Store(options.data_dir)
    classes, predicates = store.vocabulary
    predicate_ids = run.vocabulary.predicates.find_ids(predicates)
    image_triplets = [
        {(scene.labels[s], predicate_ids[p], scene.labels[o]) for s, p, o in scene.relations}
        for scene in store
    ]
    counts = Counter(triplet for triplets in image_triplets for triplet in triplets)
    triplets = sorted(key for key in counts if counts[key] >= _MIN_IMAGE_COUNT and key[1] >= 0)
    if not triplets:
        raise InputError(f"No triplet of {options.data_dir} is in {_MIN_IMAGE_COUNT} images.")
    is_relevant = np.array([[key in keys for keys in image_triplets] for key in triplets])

    ranker = EntryRanker(run)
    load_tokens = get_token_encoder(run.encoder_precision).create_split_loader(
        store, FeatureCache() if options.cache else None
    )
    compute_logits = trace_function(ranker.scorer.compute_logits, TOKEN_SPECS, TEXT_SPEC)
    text_embeddings = ranker.scorer.embed_names(classes)
    entries = np.empty(len(store), ranker.scorer.entry_dtype)
    name_scores = np.empty((len(classes), len(store)))
    for index in track_progress(range(len(store)), "Indexing"):
        tokens = load_tokens(index)
        entries[index] = ranker.scorer.compute_entry(tokens, store[index].size)
        name_scores[:, index] = expit(compute_logits(tokens, text_embeddings).max(axis=0))

    queries = [
        ParsedQuery(classes[s], run.vocabulary.predicates[p], classes[o], None)
        for s, p, o in triplets
    ]
    scores = np.zeros(is_relevant.shape)
    for row, ranking in enumerate(ranker.rank_entries(entries, queries, DEFAULT_SHORTLIST_SIZE)):
        scores[row, ranking.indices] = ranking.scores
    baseline_scores = name_scores[np.array(triplets)[:, ::2]].prod(axis=1)
    results = {
        "search": compute_mean_average_precision(scores, is_relevant),
        "names only": compute_mean_average_precision(baseline_scores, is_relevant),
    }
    print(f"{len(queries)} queries over {len(store)} images")
    for name, metrics in results.items():
        print(f"{name:12}", "  ".join(f"{key} {value:.3f}" for key, value in metrics.items()))
    return results


if __name__ == "__main__":
    run_model_command(evaluate_search, SearchEvaluationOptions)
