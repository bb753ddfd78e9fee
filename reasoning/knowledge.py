"""Builds class knowledge graphs from relationships, ADE20K, class vectors or an edge list."""

import csv
import io
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from pydantic import FiniteFloat

from data.augmentation import get_flipped_label_ids
from data.common.files import read_text, validate_content
from data.errors import InputError, prefix_errors
from data.scene import Scene
from data.sequence import Arrays
from data.store import Store
from data.vocabulary import LabelMap, Vocabulary, canonicalize_name
from reasoning.config import Options
from reasoning.votes import compute_lifts
from visrel.detector.owlvit.scorer import read_adapter_priors
from visrel.knowledge.class_vectors import load_class_vectors
from visrel.knowledge.priors import get_knowledge_scenes, remap_scenes

type Edges = dict[tuple[int, int], float]
"""Edge weights by `(receiver class, sender class)`."""

type Graph = dict[str, Edges]
"""Edges by edge type."""

_NEAREST_NEIGHBOR_COUNT = 5
_MAX_EDGE_TYPES = 64


def build_relationship_graph(
    scenes: Iterable[Scene], predicates: LabelMap, max_predicates: int
) -> Graph:
    """Counts edges from object class to subject class, for the most frequent predicates."""
    counts: dict[str, Counter[tuple[int, int]]] = defaultdict(Counter)
    for scene in scenes:
        for subject_id, predicate_id, object_id in scene.triplets.tolist():
            counts[predicates[predicate_id]][subject_id, object_id] += 1
    most_frequent = sorted(counts, key=lambda name: -counts[name].total())[:max_predicates]
    return {name: dict(counts[name]) for name in most_frequent}


def build_ade20k_graph(store: Store) -> Graph:
    """Returns part, hypernym, plural and left-right symmetry edges, and their inverses."""
    classes, predicates = store.vocabulary

    def encode_edges(name_pairs: Iterable[tuple[str, str]]) -> Edges:
        pairs = ((classes.find_id(first), classes.find_id(second)) for first, second in name_pairs)
        return {(a, b): 1.0 for a, b in pairs if a is not None and b is not None}

    flip_pairs = enumerate(get_flipped_label_ids(classes).tolist())
    graph = {
        "part of": build_relationship_graph(store, predicates, len(predicates)).get("part of", {}),
        "kind of": encode_edges(store.kinds),
        "plural of": encode_edges(
            (name + suffix, name) for name in classes for suffix in ("s", "es")
        ),
        "left of": {(a, b): 1.0 for a, b in flip_pairs if 0 <= b != a and "left" in classes[a]},
    }
    inverses = {
        f"{edge_type}, inverse": {(b, a): weight for (a, b), weight in edges.items()}
        for edge_type, edges in graph.items()
    }
    return graph | inverses


def build_similarity_graph(class_vectors: np.ndarray) -> Graph:
    """Returns edges into each class from its nearest neighbors, weighted by cosine similarity."""
    norms = np.linalg.norm(class_vectors, axis=1, keepdims=True)
    unit_vectors = class_vectors / np.maximum(norms, 1e-12)
    cosines = unit_vectors @ unit_vectors.T
    np.fill_diagonal(cosines, 0)
    neighbors = np.argsort(-cosines, axis=1, kind="stable")[:, :_NEAREST_NEIGHBOR_COUNT]
    pairs = ((a, b) for a, row in enumerate(neighbors.tolist()) for b in row if cosines[a, b] > 0)
    return {"similar to": {pair: float(cosines[pair]) for pair in pairs}}


def read_edge_list(path: Path, classes: LabelMap) -> Graph:
    """Reads CSV rows of `receiver class,edge type,sender class[,weight]`, with no header."""
    graph: Graph = defaultdict(dict)
    reader = csv.reader(io.StringIO(read_text(path), newline=None), skipinitialspace=True)
    for row in reader:
        cells, location = [cell.strip() for cell in row], f"{path}, line {reader.line_num}"
        if not any(cells):
            continue
        if len(cells) < 3 or not all(cells[:3]) or any(cells[4:]):
            raise InputError(f"{location} is not class,type,class[,weight], separated by commas.")
        weight = validate_content(
            "".join(cells[3:]) or 1, FiniteFloat, location, "a number as the edge weight"
        )
        with prefix_errors(location):
            if weight <= 0:
                raise InputError(f"The edge weight is {weight}, but must be greater than 0.")
            edges = graph[canonicalize_name(cells[1])]
            edges[classes.get_id(cells[0]), classes.get_id(cells[2])] = weight
    if not graph:
        raise InputError(f"{path} contains no edges.")
    return dict(sorted(graph.items()))


def convert_to_priors(graphs: Iterable[Graph], class_vectors: np.ndarray) -> Arrays:
    """Merges `graphs` into arrays. A class's incoming weights of one edge type sum to 1.

    Returns:
        class_vectors: `(num_classes, vector_dim)`.
        edge_kinds: `(num_edge_types,)` names.
        edges: `(num_edges, 3)` edge type, receiver class and sender class.
        edge_weights: `(num_edges,)`.
    """
    edge_sets = [(name, edges) for graph in graphs for name, edges in graph.items() if edges]
    if len(edge_sets) > _MAX_EDGE_TYPES:
        raise InputError(
            f"--graph has {len(edge_sets)} edge types. The maximum is {_MAX_EDGE_TYPES}."
        )
    rows = [
        (type_index, *pair, weight)
        for type_index, (_, edges) in enumerate(edge_sets)
        for pair, weight in sorted(edges.items())
    ]
    table = np.array(rows).reshape(-1, 4)
    edges, weights = table[:, :3].astype(np.int32), table[:, 3]
    group_ids = edges[:, 0] * len(class_vectors) + edges[:, 1]
    return {
        "class_vectors": class_vectors,
        "edge_kinds": np.array([name for name, _ in edge_sets], str),
        "edges": edges,
        "edge_weights": (weights / np.bincount(group_ids, weights)[group_ids]).astype(np.float32),
    }


def create_edgeless_priors(options: Options) -> Arrays:
    return convert_to_priors(
        [], load_class_vectors("random", [""] * options.num_objects, options.vector_dim)
    )


def count_priors(options: Options, train_store: Store) -> Arrays:
    classes = train_store.vocabulary.objects
    class_counts = np.zeros(len(classes), np.int64)
    for scene in train_store:
        np.add.at(class_counts, scene.labels, 1)
    statistics: Arrays = {"class_counts": class_counts} | read_adapter_priors(options)
    if "global" in options.module_names and (options.votes or options.open_vocabulary):
        scenes = get_knowledge_scenes(options.knowledge_dir, train_store)
        statistics["lifts"] = compute_lifts(scenes, len(classes))
    if options.open_vocabulary:
        return statistics
    if "global" not in options.module_names or not options.semantic_path:
        return create_edgeless_priors(options) | statistics
    class_vectors = load_class_vectors(options.class_vectors, classes, options.vector_dim)

    def build_graph(source: str) -> Graph:
        if source == "relationships":
            store = Store(options.knowledge_dir) if options.knowledge_dir else train_store
            predicates = store.vocabulary.predicates
            scenes = remap_scenes(store, Vocabulary(classes, predicates))
            return build_relationship_graph(scenes, predicates, options.graph_predicates)
        if source == "ade20k":
            return build_ade20k_graph(train_store)
        if source == "similarity":
            return build_similarity_graph(class_vectors)
        if not Path(source).is_file():
            raise InputError(
                f"--graph {source} is not relationships, ade20k, similarity or a file."
            )
        return read_edge_list(Path(source), classes)

    priors = convert_to_priors(map(build_graph, options.graph), class_vectors)
    print(f"Knowledge graph: {len(priors['edges']):,} edges of {len(priors['edge_kinds'])} types.")
    return priors | statistics
