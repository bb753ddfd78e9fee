"""Runs the `box-pairs` model: from OWL-ViT tokens and entity names to heatmaps and boxes."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from PIL import Image

from data.sequence import Arrays
from data.store import Store
from referring_relationships.box_pairs import CANDIDATE_COUNT, VECTOR_DIM
from referring_relationships.config import Options
from referring_relationships.model import ROLES
from referring_relationships.queries import get_scene_queries
from visrel.detector.geometry import compute_pairwise_iou
from visrel.detector.owlvit.network import BASE
from visrel.detector.owlvit.scorer import convert_to_pixels, get_token_scorer
from visrel.detector.owlvit.tokens import TOKEN_SPECS, get_token_encoder
from visrel.inference.tracing import LABELS, SIZE, call_unbatched, trace_function
from visrel.knowledge.class_vectors import ClassEmbedder
from visrel.layers.core import Tensor
from visrel.model_definition import Run

_MERGE_IOU = 0.5


def merge_overlapping_weights(boxes: Tensor, weights: Tensor) -> Tensor:
    """Gives the weight of a group of overlapping `(..., K, 4)` boxes to its best box alone."""
    is_overlapping = compute_pairwise_iou(boxes, boxes) > _MERGE_IOU
    neighbor_weights = tf.where(is_overlapping, weights[..., None, :], 0)
    is_best = tf.argmax(neighbor_weights, -1, tf.int32) == tf.range(weights.shape[-1])
    return tf.where(is_best, tf.reduce_sum(neighbor_weights, axis=-1), 0)


class BoxPairLocator:
    """In every method, `text_embeddings` and `vectors` are the result of `embed_entities`."""

    def __init__(self, run: Run[Options]) -> None:
        self._run = run
        self._scorer = get_token_scorer(run)
        self._embedder = ClassEmbedder(run)
        self.encoder = get_token_encoder(run.encoder_precision)
        specs = (
            *(TOKEN_SPECS, SIZE, tf.TensorSpec((None, 2, BASE.text_width))),
            *(tf.TensorSpec((None, 2, VECTOR_DIM)), LABELS),
        )
        self._compute_model_inputs = trace_function(self.compute_model_inputs, *specs)
        self._locate_queries = trace_function(self.locate_queries, *specs, tf.TensorSpec(()))

    def embed_entities(self, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the OWL-ViT text embedding and the MiniLM vector of each name."""
        return self._scorer.embed_names(names), self._embedder.embed_names(names)[1]

    def compute_model_inputs(
        self,
        tokens: dict[str, Tensor],
        image_size: Tensor,
        text_embeddings: Tensor,
        vectors: Tensor,
        predicates: Tensor,
    ) -> dict[str, Tensor]:
        """Selects each entity's candidates. Embeddings have shape `(num_queries, 2, dim)`."""
        entities = tf.reshape(text_embeddings, (-1, BASE.text_width))
        probabilities = tf.transpose(tf.sigmoid(self._scorer.compute_logits(tokens, entities)))
        scores, indices = tf.math.top_k(probabilities, CANDIDATE_COUNT)
        boxes = tf.gather(tokens["boxes"], indices)
        return {
            "boxes": tf.reshape(convert_to_pixels(boxes, image_size), (-1, 2, CANDIDATE_COUNT, 4)),
            "box_scores": tf.reshape(scores, (-1, 2, CANDIDATE_COUNT)),
            "vectors": vectors,
            "sizes": tf.tile(image_size[None], (tf.size(predicates), 1)),
            "predicates": predicates,
        }

    def locate_queries(self, *arguments: Tensor) -> dict[str, Tensor]:
        """Takes the arguments of `compute_model_inputs`, and then a threshold.

        The outputs are those of `inference.locate_queries`. The boxes are the candidates whose
        weight is at least the threshold times the largest weight.
        """
        *input_arguments, threshold = arguments
        inputs = self.compute_model_inputs(*input_arguments)
        outputs = call_unbatched(self._run.model, inputs)
        weights = merge_overlapping_weights(inputs["boxes"], outputs["box_weights"])
        weights /= tf.reduce_max(weights, axis=2, keepdims=True)
        scores = tf.where(weights >= threshold, weights * inputs["box_scores"], 0)
        scores, order = tf.math.top_k(scores, CANDIDATE_COUNT)
        boxes = tf.gather(inputs["boxes"], order, batch_dims=2)
        size = self._run.options.heatmap_size
        results = {}
        for index, role in enumerate(ROLES):
            results[f"{role}_heatmap"] = tf.reshape(outputs[role], (-1, size, size))
            results[f"{role}_boxes"] = boxes[:, index]
            results[f"{role}_scores"] = scores[:, index]
        return results

    def locate_names(
        self, image: Image.Image, triplets: Sequence[Sequence[str]], threshold: float
    ) -> Arrays:
        """Applies `locate_queries` to triplets of subject, predicate and object names."""
        embeddings = self.embed_entities([name for triplet in triplets for name in triplet[::2]])
        predicates = self._run.vocabulary.predicates.get_ids(triplet[1] for triplet in triplets)
        return self._locate_queries(
            self.encoder.encode_image(image),
            image.size,
            *(rows.reshape(len(triplets), 2, -1) for rows in embeddings),
            predicates,
            threshold,
        )

    def create_input_loader(self, store: Store) -> Callable[[int], Arrays]:
        """Returns a loader of the model's inputs, with a row for each of `get_scene_queries`."""
        load_tokens = self.encoder.create_split_loader(store, self._run.cache)
        text_embeddings, vectors = self.embed_entities(store.vocabulary.objects)
        predicate_ids = self._run.vocabulary.predicates.get_ids(store.vocabulary.predicates)

        def load_inputs(index: int) -> Arrays:
            scene = store[index]
            triplets = get_scene_queries(scene, heatmap_size=1).triplets
            entities, predicates = triplets[:, ::2], predicate_ids[triplets[:, 1]]
            return self._compute_model_inputs(
                load_tokens(index),
                scene.size,
                text_embeddings[entities],
                vectors[entities],
                predicates,
            )

        return load_inputs
