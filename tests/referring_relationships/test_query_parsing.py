"""Parsing of comma-separated and English queries."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from data.errors import InputError
from data.vocabulary import LabelMap
from referring_relationships.query_parsing import MIN_COSINE_SIMILARITY, parse_query


def build_label_map(names, label_type="predicate"):
    return LabelMap([name.strip() for name in names.split(",")], label_type)


PREDICATES = build_label_map(
    """on, wear, has, next to, stand next to, park next, above, behind, in the front of, under,
    sit under, near, walk, in, by, with, on the top of, on the left of, sit on, ride, carry, look,
    at, attach to, cover, watch, inside, taller than, lying on, talk, talk on, fly, face, hold,
    follow, pull, open, load, cut, cut with, board, pet, of"""
)
CLASSES = build_label_map(
    """person, horse, watch, hand, face, clock, tv, fly, wall, dining table, chair, building, tree,
    trees, glass, glasses, parking meter, car, train, track, traffic light, trash can, can, phone,
    red circle, bench, shelf""",
    "class",
)


def build_fake_encoder(phrase, predicate, similarity):
    """Returns an `embed_names` in which `phrase` is similar only to `predicate`."""
    vectors = {phrase: [1, 0], predicate: [similarity, (1 - similarity**2) ** 0.5]}

    def embed_names(names):
        embeddings = np.eye(len(names), len(names) + 2, k=2)
        for index, name in enumerate(names):
            if name in vectors:
                embeddings[index] = np.pad(vectors[name], (0, len(names)))
        return embeddings

    return embed_names


@pytest.mark.parametrize("classes", [CLASSES, None], ids=["closed", "open"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("person,ride,horse", "person,ride,horse"),
        ("person, riding, horse", "person,ride,horse"),
        ("?,ride,horse", "?,ride,horse"),
        ("? riding a horse?", "?,ride,horse"),
        ("person riding ?", "person,ride,?"),
        ("A person who is riding on the horse.", "person,ride,horse"),
        ("person rides horse", "person,ride,horse"),
        ("person rode a horse", "person,ride,horse"),
        ("person is sitting on a chair", "person,sit on,chair"),
        ("person sitting down on a chair", "person,sit on,chair"),
        ("person lies on a bench", "person,lying on,bench"),
        ("car parked next to a tree", "car,park next,tree"),
        ("person having glasses", "person,has,glasses"),
        ("clock attached to a wall", "clock,attach to,wall"),
        ("person looking at trees", "person,look,trees"),
        ("person talking on a phone", "person,talk on,phone"),
        ("trash can in front of a traffic light", "trash can,in the front of,traffic light"),
        ("red circle on top of a car", "red circle,on the top of,car"),
        ("car to the left of a trash can", "car,on the left of,trash can"),
        ("tree is taller than a person", "tree,taller than,person"),
        ("person wearing a watch", "person,wear,watch"),
        ("watch on hand", "watch,on,hand"),
        ("the face of a clock", "face,of,clock"),
        ("person watching tv", "person,watch,tv"),
        ("person watches tv", "person,watch,tv"),
        ("fly on a wall", "fly,on,wall"),
        ("dining table next to a chair", "dining table,next to,chair"),
        ("building behind a tree", "building,behind,tree"),
        ("parking meter next to a car", "parking meter,next to,car"),
        ("train on track", "train,on,track"),
    ],
)
def test_inflections_and_filler_words_need_no_notice(text, expected, classes):
    assert parse_query(text, PREDICATES, classes) == (*expected.split(","), None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a man in front of the red fire truck", "man,in the front of,red fire truck"),
        ("Forklift carrying a wooden pallet!", "Forklift,carry,wooden pallet"),
        ("cup of tea on a table", "cup of tea,on,table"),
        ("gold watch on a hand", "gold watch,on,hand"),
        ("brick building behind a parked car", "brick building,behind,parked car"),
        ("wooden cutting board on a table", "wooden cutting board,on,table"),
        ("man in a red shirt riding a horse", "man in a red shirt,ride,horse"),
    ],
)
def test_open_vocabulary_keeps_free_text(text, expected):
    assert parse_query(text, PREDICATES) == (*expected.split(","), None)


def test_closed_vocabulary_resolves_case_and_plurals():
    assert parse_query("People on the BENCHES", PREDICATES, CLASSES)[:3:2] == ("person", "bench")
    assert parse_query("clocks on shelves", PREDICATES, CLASSES)[:3:2] == ("clock", "shelf")


def test_other_predicate_list():
    predicates = build_label_map("left of, right of, above, below")
    query = parse_query("a red circle to the left of a car", predicates, CLASSES)
    assert query == ("red circle", "left of", "car", None)
    assert parse_query("car under tree", predicates).predicate == "below"


@pytest.mark.parametrize(
    "names", [("a menina", "está no", "cavalo."), ("人", "骑", "马"), ("a, b", "not on", "the")]
)
def test_known_comma_query_is_unchanged(names):
    text = ",".join(f'"{name}"' for name in names)
    for classes in (LabelMap(names[::2]), None):
        assert parse_query(text, LabelMap([names[1]]), classes) == (*names, None)


@pytest.mark.parametrize("classes", [CLASSES, None], ids=["closed", "open"])
@pytest.mark.parametrize(
    ("phrase", "expected"),
    [
        ("underneath", "under"),
        ("sitting underneath", "sit under"),
        ("perched on", "on"),
        ("kneels next to", "next to"),
        ("perched on top of", "on the top of"),
        ("flies above", "above"),
        ("parked by", "park next"),
        ("walked by", "by"),
        ("grabbing", "hold"),
    ],
)
def test_unknown_predicate_is_replaced_with_notice(phrase, expected, classes):
    notice = f'The predicate "{phrase}" is unknown, so "{expected}" is used.'
    query = parse_query(f"person {phrase} a tree", PREDICATES, classes)
    assert query == ("person", expected, "tree", notice)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("horse ridden by a person", "ride"),
        ("a horse is being chased by a person", "follow"),
        ("horse,held by,person", "hold"),
    ],
)
def test_passive_voice_swaps_roles(text, expected):
    query = parse_query(text, PREDICATES, CLASSES)
    assert query[:3] == ("person", expected, "horse")
    assert "swapped" in query.notice


def test_embedding_must_reach_threshold():
    text = "person lugging a chair"
    embed_names = build_fake_encoder("lugging", "carry", MIN_COSINE_SIMILARITY + 0.01)
    assert parse_query(text, PREDICATES, CLASSES, embed_names).predicate == "carry"
    embed_names = build_fake_encoder("lugging", "carry", MIN_COSINE_SIMILARITY - 0.01)
    with pytest.raises(InputError, match="Unknown predicate 'lugging'"):
        parse_query(text, PREDICATES, CLASSES, embed_names)


@pytest.mark.parametrize("classes", [CLASSES, None], ids=["closed", "open"])
@pytest.mark.parametrize(
    ("phrase", "opposite"),
    [
        ("far from", "near"),
        ("outside", "inside"),
        ("outside of", "of"),
        ("without", "with"),
        ("not on", "on"),
        ("isn't riding", "ride"),
        ("falling off", "on"),
        ("shorter than", "taller than"),
        ("unloading", "load"),
        ("closing", "open"),
        ("pushing", "pull"),
        ("looking under", "under"),
        ("surrounded by", "by"),
    ],
)
def test_contradiction_is_rejected(phrase, opposite, classes):
    embed_names = build_fake_encoder(phrase, opposite, 0.99)
    with pytest.raises(InputError, match=r"negation|Unknown predicate"):
        parse_query(f"person {phrase} a car", PREDICATES, classes, embed_names)


@pytest.mark.parametrize("classes", [CLASSES, None], ids=["closed", "open"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "empty"),
        ("x" * 301, "301 characters"),
        ("person horse", "no predicate"),
        ("person blorp horse", "Unknown predicate 'blorp'. Nearest"),
        ("riding a horse", "no subject or no object"),
        ("sitting on a chair", "no subject or no object"),
        ("person sitting on", "no subject or no object"),
        ("person riding a", "no subject or no object"),
        ("person,\nride", "not of the form"),
    ],
)
def test_invalid_query_raises_one_line_error(text, message, classes):
    with pytest.raises(InputError, match=message) as error:
        parse_query(text, PREDICATES, classes)
    assert "\n" not in str(error.value)


def test_unknown_class_is_rejected():
    with pytest.raises(InputError, match="Unknown class 'red horse'"):
        parse_query("person riding a red horse", PREDICATES, CLASSES)


def test_import_does_not_load_tensorflow():
    code = "import sys, referring_relationships.query_parsing; exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])
