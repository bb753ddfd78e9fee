"""The adapter's priors, training targets and loss."""

import numpy as np
import tensorflow as tf
from scipy.special import expit

from data.boxes import compute_iou
from data.formats.names import read_names
from data.scene import Scene
from data.sequence import Arrays, Example, create_batch_sampler
from data.store import Store
from data.vocabulary import extract_words
from visrel.detector.owlvit.config import Options
from visrel.detector.owlvit.detector import create_class_list
from visrel.detector.owlvit.scorer import get_token_scorer
from visrel.detector.owlvit.text import embed_texts
from visrel.detector.owlvit.tokens import TOKEN_COUNT, get_token_encoder
from visrel.layers.core import Tensor
from visrel.model_definition import Run, TrainingTask

_MIN_MATCH_IOU = 0.5


def count_priors(options: Options, train_split: Store) -> Arrays:
    """Returns the default classes, and the text embeddings of those and the training classes."""
    classes = train_split.vocabulary.objects
    path = options.default_classes_path
    default_classes = create_class_list(read_names(path, "class") if path else classes)
    names = sorted(set(map(extract_words, classes + default_classes)))
    return {
        "default_classes": np.array(default_classes),
        "text_names": np.array(names),
        "text_embeddings": embed_texts(names),
    }


def assign_targets(scene: Scene, tokens: Arrays, text_embeddings: np.ndarray) -> np.ndarray:
    """Returns `(num_tokens, num_classes)` targets with one positive token per ground-truth box.

    Among the tokens that match a box, that is the one with the best product of OWL-ViT's
    probability and the cubed IoU.
    """
    token_boxes = tokens["boxes"].clip(0, 1) * np.tile(scene.size, 2)
    ious = compute_iou(token_boxes[:, None], scene.boxes)
    logits = tokens["embeddings"].astype(np.float32) @ text_embeddings[scene.labels].T
    quality = expit(logits + tokens["biases"][:, None]) * ious**3 * (ious >= _MIN_MATCH_IOU)
    is_matched = quality.any(axis=0)
    targets = np.zeros((TOKEN_COUNT, len(text_embeddings)), np.float32)
    targets[quality.argmax(axis=0)[is_matched], scene.labels[is_matched]] = 1
    return targets


def compute_image_losses(targets: Tensor, logits: Tensor) -> Tensor:
    """Sums binary cross-entropy over tokens and classes. `targets` has an extra row axis."""
    losses = tf.nn.softplus(logits[:, None]) - targets * logits[:, None]
    return tf.reduce_sum(losses, axis=(2, 3))


def build_training_task(run: Run[Options], store: Store) -> TrainingTask:
    load_tokens = get_token_encoder(run.encoder_precision).create_split_loader(store, run.cache)
    text_embeddings = get_token_scorer(run).embed_names(run.vocabulary.objects)

    def load_example(index: int, rng: np.random.Generator) -> Example:
        tokens = load_tokens(index)
        # An image is one row, because the number of tokens is fixed.
        targets = assign_targets(store[index], tokens, text_embeddings)[None]
        inputs = tokens | {"text_embeddings": text_embeddings}
        return Example(inputs, {}, {"logits": targets}, {"logits": np.ones(1, np.float32)})

    indices = [index for index, scene in enumerate(store) if len(scene.boxes)]
    sample_batches = create_batch_sampler(indices, run.options.batch_size)
    return TrainingTask(run.model, {"logits": compute_image_losses}, sample_batches, load_example)
