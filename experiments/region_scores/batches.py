"""Builds the priors and the training batches from a subset of a split's annotations."""

import itertools

import numpy as np

from data.augmentation import HorizontalFlip
from data.errors import InputError
from data.scene import Scene
from data.sequence import Arrays, EpochBatches, Example
from data.store import Store
from data.subsets import select_scenes
from experiments.region_scores.config import Options
from experiments.region_scores.simulation import SimulatedClassifier
from reasoning import knowledge
from reasoning.batches import create_example
from reasoning.losses import build_losses
from visrel.knowledge.class_vectors import load_class_vectors
from visrel.model_definition import Run, TrainingTask


def select_training_scenes(options: Options, store: Store) -> Store:
    """Returns `train_images` scenes, which depend on the seed. A smaller subset is nested."""
    if not options.train_images:
        return store
    if options.train_images > len(store):
        raise InputError(
            f"--train-images {options.train_images} exceeds the {len(store)} training images."
        )
    indices = np.random.default_rng(options.seed).permutation(len(store))[: options.train_images]
    return select_scenes(store, sorted(indices.tolist()))


def count_priors(options: Options, store: Store) -> Arrays:
    priors = knowledge.count_priors(options, select_training_scenes(options, store))
    classes = store.vocabulary.objects
    vectors = load_class_vectors(options.class_vectors, classes, options.vector_dim)
    return priors | {"appearance_vectors": vectors}


def create_simulated_classifier(run: Run[Options]) -> SimulatedClassifier:
    vectors, class_counts = run.priors["appearance_vectors"], run.priors["class_counts"]
    return SimulatedClassifier(vectors, class_counts, run.options.signal)


def create_head_inputs(options: Options, scene: Scene, scores: np.ndarray) -> Arrays:
    """Scales the scene to `long_side`. `scores` is `(num_boxes, num_classes)` probabilities."""
    size = np.array([scene.height, scene.width])
    return {
        "grid": -(-size * options.long_side // (size.max() * options.feature_layer.stride)).astype(
            np.int32
        ),
        "boxes": scene.boxes * np.float32(options.long_side / size.max()),
        "real": np.ones(len(scores), np.int32),
        "scores": scores.astype(np.float32),
    }


def build_training_task(run: Run[Options], store: Store) -> TrainingTask:
    """Samples new scores whenever a scene is loaded, so only the annotations can be memorized."""
    options, losses = run.options, build_losses(run.options)
    scenes = [scene for scene in select_training_scenes(options, store) if len(scene.boxes)]
    flip = HorizontalFlip(run.vocabulary, options.mirror)
    classifier = create_simulated_classifier(run)

    def sample_batches(rng: np.random.Generator) -> EpochBatches:
        indices = itertools.chain.from_iterable(
            rng.permutation(len(scenes)) for _ in itertools.count()
        )
        batches = itertools.batched(indices, options.batch_size, strict=True)
        return list(itertools.islice(batches, options.steps if scenes else 0))

    def load_example(index: int, rng: np.random.Generator) -> Example:
        scene, _ = flip.flip_randomly(scenes[index], rng)
        inputs = create_head_inputs(options, scene, classifier.sample_scores(scene.labels, rng))
        return create_example(inputs, scene.labels, losses)

    return TrainingTask(run.model, losses, sample_batches, load_example)
