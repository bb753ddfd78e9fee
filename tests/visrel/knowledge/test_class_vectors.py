import numpy as np
import pytest
from scipy.spatial.distance import pdist

from data.errors import InputError
from visrel.knowledge.class_vectors import load_class_vectors


def read_vectors(directory, text, names):
    (directory / "words.vec").write_text(text, encoding="utf-8")
    return load_class_vectors(str(directory / "words.vec"), names, 2)


@pytest.mark.parametrize("space", ["\N{NO-BREAK SPACE}", "\N{IDEOGRAPHIC SPACE}", "\x85"])
def test_only_a_plain_space_or_tab_ends_a_word(tmp_path, space):
    text = f"dog 1 2\ndog{space} 7 7\n{space} dog 8 8\ndog{space}bowl 9 9\nrug\t3\t4\n"
    assert read_vectors(tmp_path, text, ["dog", "rug"]).tolist() == [[1, 2], [3, 4]]


def test_synset_gets_the_vector_of_its_words(tmp_path):
    vectors = read_vectors(tmp_path, "dog 1 2\nbowl 3 6\n", ["dog.n.01", "dog_bowl.n.02"])
    assert vectors.tolist() == [[1, 2], [2, 4]]
    np.testing.assert_array_equal(
        *(load_class_vectors("minilm", [name], 384) for name in ("dog.n.01", "dog"))
    )


def test_names_with_the_same_words_get_different_vectors(tmp_path):
    names = ["dog house", "house dog", "dog.n.01", "dog.n.03", "house"]
    vectors = read_vectors(tmp_path, "dog 1 2\nhouse 3 6\n", names)
    assert pdist(vectors).min() > 0.05
    assert vectors[-1].tolist() == [3, 6]


def test_names_outside_the_text_encoder_vocabulary_get_different_vectors():
    names = ["箱", "鍋", "椅", "año", "ano", "🚲", "🐴"]
    vectors = load_class_vectors("minilm", names, 384)
    assert pdist(vectors).min() > 0.5
    np.testing.assert_allclose(load_class_vectors("minilm", ["鍋"], 384)[0], vectors[1], atol=1e-5)


@pytest.mark.parametrize("text", ["dog 1 x\n", "dog\n", "dog 1 nan\n", "dog 1 2 3\n", "cat 1 2\n"])
def test_invalid_vector_file_raises_input_error(tmp_path, text):
    with pytest.raises(InputError, match=r"words\.vec"):
        read_vectors(tmp_path, text, ["dog"])
