"""Embeds class names with a text model, a word-vector file or random vectors."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from data.common.files import validate_content
from data.errors import InputError, format_truncated_list
from data.formats.names import read_names
from data.formats.pickles import convert_arrays_to_lists, read_pickle
from data.vocabulary import LabelMap, extract_words
from visrel.knowledge.names import separate_equal_vectors
from visrel.model_definition import Run


def load_class_vectors(source: str, names: Sequence[str], vector_dim: int) -> np.ndarray:
    """Returns `(num_names, vector_dim)` float32. Shorter vectors are padded with zeros.

    Args:
        source: `minilm`, `random`, DSR's `params_emb.pkl`, or a word2vec or fastText text file.
    """
    if source == "random":
        rng = np.random.default_rng(0)
        return rng.normal(size=(len(names), vector_dim)).astype(np.float32)
    if source == "minilm":
        from visrel.knowledge import minilm

        vectors = minilm.encode_names(names)
    elif source.lower().endswith(".pkl"):
        vectors = _read_pickled_vectors(Path(source), names)
    else:
        vectors = _read_text_vectors(Path(source), names)
    source_dim = vectors.shape[1]
    if source_dim > vector_dim:
        raise InputError(
            f"The vectors of {source} have dimension {source_dim}, which exceeds --vector-dim "
            f"{vector_dim}. Set --vector-dim {source_dim}."
        )
    if not np.isfinite(vectors).all():
        raise InputError(f"The vectors of {source} contain a value that is not finite.")
    vectors = separate_equal_vectors(vectors, names)
    return np.pad(vectors, [(0, 0), (0, vector_dim - source_dim)]).astype(np.float32)


class ClassEmbedder:
    """Looks up a run's class vectors, and encodes new names if the run was trained on MiniLM."""

    def __init__(self, run: Run[Any]) -> None:
        self._classes = run.vocabulary.objects
        self._vectors = run.priors["class_vectors"]
        self._new_vectors: dict[str, np.ndarray] = {}
        self.is_open_vocabulary = (
            run.options.is_open_vocabulary or run.options.class_vectors == "minilm"
        )

    def embed_names(self, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Returns `(num_names,)` labels, with -1 for a new name, and `(num_names, dim)` vectors."""
        if not self.is_open_vocabulary:
            labels = self._classes.get_ids(names)
            return labels, self._vectors[labels]
        labels = self._classes.find_ids(names)
        vectors = self._vectors[labels]
        new_indices = np.flatnonzero(labels < 0).tolist()
        if new_names := sorted({names[index] for index in new_indices} - set(self._new_vectors)):
            new_vectors = load_class_vectors("minilm", new_names, vectors.shape[1])
            self._new_vectors.update(zip(new_names, new_vectors, strict=True))
        for index in new_indices:
            vectors[index] = self._new_vectors[names[index]]
        return labels, vectors


def _read_pickled_vectors(path: Path, names: Sequence[str]) -> np.ndarray:
    """The file has one row for each line of the `obj.txt` in the same directory."""
    rows = validate_content(
        convert_arrays_to_lists(read_pickle(path)), list[list[float]], path, "one vector per class"
    )
    names_path = path.with_name("obj.txt")
    if not names_path.exists():
        raise InputError(f"{names_path} is missing. It must list the class of each row of {path}.")
    classes: LabelMap = read_names(names_path, "class")
    if len(rows) != len(classes) or len(set(map(len, rows))) != 1:
        raise InputError(
            f"{path} must contain {len(classes):,} vectors of equal dimension, one for each line "
            f"of {names_path}."
        )
    return np.array(rows)[classes.get_ids(names)]


def _read_text_vectors(path: Path, names: Sequence[str]) -> np.ndarray:
    """A name that has no entry of its own in the file gets the mean vector of its words."""
    word_lists = [extract_words(name).split() for name in names]
    phrases = ["_".join(words) for words in word_lists]
    vectors = _read_word_vectors(path, set(phrases).union(*word_lists))
    key_lists = [
        [phrase] if phrase in vectors else words
        for phrase, words in zip(phrases, word_lists, strict=True)
    ]
    missing_names = [
        name
        for name, keys in zip(names, key_lists, strict=True)
        if not keys or set(keys) - vectors.keys()
    ]
    if missing_names:
        raise InputError(f"{path} has no vector for {format_truncated_list(missing_names)}.")
    return np.array([np.mean([vectors[key] for key in keys], axis=0) for keys in key_lists])


def _read_word_vectors(path: Path, requested_words: set[str]) -> dict[str, np.ndarray]:
    """Streams the file, which may contain millions of words. Lowercase entries take precedence."""
    vectors: dict[str, np.ndarray] = {}
    vector_dim = 0
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for line_number, line in enumerate(lines, start=1):
                # Other whitespace, such as a no-break space, is part of a word in fastText's files.
                word, *values_text = re.split(r"[ \t]", line, maxsplit=1)
                key = unicodedata.normalize("NFC", word.lower())
                if key in requested_words and (key not in vectors or word.islower()):
                    vectors[key] = np.array("".join(values_text).split(), float)
                    vector_dim = vector_dim or len(vectors[key])
                    if len(vectors[key]) != vector_dim or not vector_dim:
                        raise ValueError(f"line {line_number} has {len(vectors[key])} numbers")
    except ValueError as error:
        raise InputError(f"{path} is not a UTF-8 text file of word vectors: {error}") from error
    return vectors
