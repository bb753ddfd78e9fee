"""A loaded model and index, which answer any number of queries."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from data.errors import InputError
from referring_relationships.query_parsing import ParsedQuery, parse_wildcard_query
from referring_relationships.retrieval.index import ImageIndex, IndexedImages, IndexUpdate
from referring_relationships.retrieval.network import load_search_run
from referring_relationships.retrieval.options import (
    DEFAULT_SHORTLIST_SIZE,
    IndexOptions,
    RankingOptions,
)
from referring_relationships.retrieval.ranking import EntryRanker, Ranking
from referring_relationships.retrieval.results import (
    Match,
    MatchedEntity,
    QueryMatches,
    SearchResults,
)
from visrel.detector.owlvit.tokens import get_token_encoder
from visrel.inference.inputs import convert_names
from visrel.inference.prediction import find_images
from visrel.inference.scene_graphs import round_box
from visrel.knowledge import minilm

_DEFAULT_DISPLAY_COUNT = 10


class Searcher:
    """Searches the images as of the last `update_index`. Threads may share one.

    Attributes:
        last_update: the counts and the unreadable images of that update.
    """

    def __init__(self, options: IndexOptions) -> None:
        self._sources = list(map(Path, options.images))
        run = load_search_run(options.model_checkpoint, options.precision)
        self._predicates = run.vocabulary.predicates
        self._encoder = get_token_encoder(run.encoder_precision)
        self._ranker = EntryRanker(run)
        scorer = self._ranker.scorer
        key = scorer.compute_index_key(run.encoder_precision)
        self._index = ImageIndex(options.index_dir, key, scorer.entry_dtype, self._compute_entry)
        self._images = IndexedImages([], np.empty(0, scorer.entry_dtype))
        self.last_update = IndexUpdate()

    @property
    def index_path(self) -> Path:
        return self._index.path

    def update_index(self) -> IndexUpdate:
        """Indexes the added and changed files, and drops the removed ones."""
        directories = [path for path in self._sources if path.is_dir()]
        images, update = self._index.update(list(find_images(self._sources)), directories)
        if not images.paths:
            raise InputError(" ".join(["There is no readable image.", *update.errors[:1]]))
        self._images, self.last_update = images, update
        return update

    def parse_queries(self, queries: str | Sequence[str]) -> list[ParsedQuery]:
        """Raises `InputError` for any query that a call would reject."""
        texts = [queries] if isinstance(queries, str) else convert_names(queries, "queries")
        if not texts:
            raise InputError("queries is empty. Give at least one query.")
        parsed = [
            parse_wildcard_query(text, self._predicates, minilm.encode_names) for text in texts
        ]
        self._ranker.embed_queries(parsed)  # The text encoder limits the length of a name.
        return parsed

    def __call__(
        self,
        queries: str | Sequence[str],
        top: int | None = None,
        min_score: float = 0.0,
        shortlist_size: int = DEFAULT_SHORTLIST_SIZE,
    ) -> SearchResults:
        """Ranks the images for queries such as "person riding a horse" or "? on a table".

        The other arguments are the flags of `search`. It reads no file of an image or the index.
        """
        options = RankingOptions.of(top=top, min_score=min_score, shortlist_size=shortlist_size)
        parsed_queries = self.parse_queries(queries)
        paths, entries = self._images
        shortlist_size = max(options.shortlist_size, options.top or 0)
        rankings = self._ranker.rank_entries(entries, parsed_queries, shortlist_size)
        results = []
        for query, ranking in zip(parsed_queries, rankings, strict=True):
            matches = _create_matches(paths, ranking)[: options.top]
            matches = [match for match in matches if match.score >= options.min_score]
            results.append(QueryMatches(query[:3], matches, query.notice))
        return SearchResults(results, options.top or _DEFAULT_DISPLAY_COUNT)

    def _compute_entry(self, image: Image.Image) -> np.ndarray:
        return self._ranker.scorer.compute_entry(self._encoder.encode_image(image), image.size)


def _create_matches(paths: Sequence[Path], ranking: Ranking) -> list[Match]:
    matches = []
    for index, score, boxes, names, predicate in zip(*ranking, strict=True):
        subject, object_ = map(MatchedEntity, names.tolist(), map(round_box, boxes), strict=True)
        matches.append(
            Match(paths[index], round(float(score), 5), subject, str(predicate), object_)
        )
    return matches
