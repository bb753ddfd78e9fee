"""The Referring Relationships predictor, its TensorBoard samples, and its exported signature."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import tensorflow as tf
from PIL import Image

from data import images
from data.errors import InputError
from data.store import Store
from referring_relationships.candidates import BoxPairLocator
from referring_relationships.config import (
    UNKNOWN,
    LocateOptions,
    Options,
    PredictOptions,
    split_chain,
)
from referring_relationships.inference import HeatmapModel, locate_queries
from referring_relationships.inspection import ShiftInspector
from referring_relationships.model import QUERY_FIELDS, ROLES
from referring_relationships.query_parsing import ParsedQuery, parse_query
from referring_relationships.results import LocatedChain, LocatedEntity, LocatedQueries, QueryResult
from visrel.detector.owlvit.signatures import select_input_classes
from visrel.inference.inputs import ImageLike, convert_names, load_input_image
from visrel.inference.options import ClassExportOptions
from visrel.inference.predictor import Predictor
from visrel.inference.tracing import get_image_size
from visrel.knowledge import minilm
from visrel.layers.core import Tensor
from visrel.layers.resizing import resize_nearest_like_pillow
from visrel.model_definition import Run, Signature, Signatures
from visrel.results import InputImage, Prediction, escape_controls

_SAMPLE_IMAGE_COUNT = 3
_MAX_INSPECTED_QUERIES = 8


class Locator(Predictor[Options]):
    """Locates the subject and object of queries. The backbone runs once per image."""

    def __init__(self, run: Run[Options]) -> None:
        super().__init__(run)
        self._heatmap_model = run.get_or_create_resource(HeatmapModel)
        is_open = run.options.open_vocabulary
        self._box_pair_locator = run.get_or_create_resource(BoxPairLocator) if is_open else None

    def load_weights(self) -> None:
        """Loads the weights that the first call would otherwise load."""
        if self._box_pair_locator:
            self._box_pair_locator.encoder.load_weights()

    def __call__(
        self,
        image: ImageLike,
        queries: str | Sequence[str],
        threshold: float = 0.5,
        show_iterations: bool = False,
    ) -> LocatedQueries:
        """Locates queries such as "person riding a horse" or "person,ride,horse".

        A lower `threshold` gives larger or more boxes.
        """
        threshold = LocateOptions.of(heatmap_threshold=threshold).heatmap_threshold
        parsed_queries = self.parse_queries(queries)
        return self.locate_parsed(
            load_input_image(image), parsed_queries, threshold, show_iterations
        )

    def follow_chain(self, image: ImageLike, chain: str, threshold: float = 0.5) -> LocatedChain:
        """Moves attention along a chain such as "phone,in,hand,of,person"."""
        threshold = LocateOptions.of(heatmap_threshold=threshold).heatmap_threshold
        inspector, links = ShiftInspector(self._run), split_chain(chain)
        names = [links[0][0], *(name for link in links for name in link[1:])]
        triplets = self.encode_triplets(links)
        return inspector.follow_chain(load_input_image(image), triplets, names, threshold)

    def parse_queries(self, queries: str | Sequence[str]) -> list[ParsedQuery]:
        texts = [queries] if isinstance(queries, str) else convert_names(queries, "queries")
        if not texts:
            raise InputError("queries is empty. Give at least one query.")
        classes, predicates = self._run.vocabulary
        if self._box_pair_locator:
            parsed = [parse_query(text, predicates, None, minilm.encode_names) for text in texts]
        else:
            parsed = [parse_query(text, predicates, classes) for text in texts]
        self._validate_entities(name for query in parsed for name in (query.subject, query.object))
        return parsed

    def _validate_entities(self, names: Iterable[str]) -> None:
        if UNKNOWN in names and not self._run.options.discovery:
            raise InputError(f"Only a run trained with --discovery takes {UNKNOWN} in a query.")

    def encode_triplets(self, name_triplets: Iterable[Sequence[str]]) -> np.ndarray:
        """Returns the `(num_queries, 3)` subject, predicate and object ids."""
        classes, predicates = self._run.vocabulary

        def encode_entity(name: str) -> int:
            self._validate_entities([name])
            return len(classes) if name == UNKNOWN else classes.get_id(name)

        ids = [
            (encode_entity(subject), predicates.get_id(predicate), encode_entity(object_name))
            for subject, predicate, object_name in name_triplets
        ]
        return np.array(ids, np.int32)

    def locate_parsed(
        self,
        image: InputImage,
        queries: list[ParsedQuery],
        threshold: float = 0.5,
        show_iterations: bool = False,
    ) -> LocatedQueries:
        """Locates the queries that `parse_queries` returned."""
        inspector = ShiftInspector(self._run) if show_iterations else None
        names = [query[:3] for query in queries]
        if self._box_pair_locator:
            outputs = self._box_pair_locator.locate_names(image.content, names, threshold)
        else:
            pixels = images.resize_to_square(image.content, self._run.options.input_dim)
            outputs = self._heatmap_model.locate_queries(
                pixels, image.content.size, self.encode_triplets(names), threshold
            )
        results = []
        for row, query in enumerate(queries):
            subject, object_entity = (
                LocatedEntity.from_arrays(
                    name, *(outputs[f"{role}_{key}"][row] for key in ("heatmap", "boxes", "scores"))
                )
                for role, name in zip(ROLES, (query.subject, query.object), strict=True)
            )
            results.append(QueryResult(subject, query.predicate, object_entity, query.notice))
        if not inspector:
            return LocatedQueries(image, results)
        inspected = self.encode_triplets(names[:_MAX_INSPECTED_QUERIES])
        iteration_image = inspector.draw_iterations(image.content, inspected)
        return LocatedQueries(image, results, iteration_image)


def build_predictor(
    run: Run[Options], options: PredictOptions, image_names: list[str]
) -> Callable[[InputImage], Prediction]:
    locator, threshold = Locator(run), options.heatmap_threshold
    # An invalid query would otherwise be reported once per image.
    if options.chain or options.show_iterations:
        ShiftInspector(run)
    if options.chain:
        locator.encode_triplets(split_chain(options.chain))
        return functools.partial(locator.follow_chain, chain=options.chain, threshold=threshold)
    queries = locator.parse_queries(options.query)
    for notice in filter(None, (query.notice for query in queries)):
        print(escape_controls(notice), file=sys.stderr)
    locator.load_weights()
    return functools.partial(
        locator.locate_parsed,
        queries=queries,
        threshold=threshold,
        show_iterations=options.show_iterations,
    )


def draw_sample_predictions(run: Run[Options], store: Store) -> list[Image.Image]:
    """Draws the first query of each of the first scenes that have one."""
    locator = Locator(run)
    indices = (index for index, scene in enumerate(store) if len(scene.relations))
    classes, predicates = store.vocabulary
    samples = []
    for index in itertools.islice(indices, _SAMPLE_IMAGE_COUNT):
        subject, predicate, object_id = store[index].triplets[0]
        query = ParsedQuery(classes[subject], predicates[predicate], classes[object_id], None)
        image = InputImage(store.read_image(index))
        samples.append(locator.locate_parsed(image, [query]).to_image())
    return samples


def build_signatures(run: Run[Options], options: ClassExportOptions) -> Signatures:
    classes = select_input_classes(run, options)
    special_labels = {UNKNOWN: len(classes)} if run.options.discovery else {}
    if run.options.open_vocabulary:
        locator = run.get_or_create_resource(BoxPairLocator)
        locator.encoder.load_weights()
        embeddings = locator.embed_entities([*classes, *special_labels])

    def locate_triplets(pixels: Tensor, *columns: Tensor) -> dict[str, Tensor]:
        triplets = tf.stack(columns, axis=1)
        if run.options.open_vocabulary:
            return locator.locate_queries(
                locator.encoder.encode_pixels(pixels),
                get_image_size(pixels),
                *(tf.gather(table, triplets[:, ::2]) for table in embeddings),
                triplets[:, 1],
                0.5,
            )
        resized = resize_nearest_like_pillow(pixels, run.options.input_dim)
        return locate_queries(run, resized, get_image_size(pixels), triplets, 0.5)

    specs = [tf.TensorSpec((None,), tf.int32, field) for field in QUERY_FIELDS]
    return {"locate": lambda: Signature(locate_triplets, specs, classes, special_labels)}
