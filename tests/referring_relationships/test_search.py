"""`search` with the pretrained run, on photographs from COCO."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from data.boxes import compute_iou
from data.errors import InputError
from data.vocabulary import LabelMap
from experiments.search import compute_mean_average_precision
from referring_relationships.query_parsing import parse_wildcard_query
from referring_relationships.retrieval import entries
from referring_relationships.retrieval.network import load_search_run
from referring_relationships.retrieval.options import SearchOptions
from referring_relationships.search import load_searcher, search
from visrel.detector.owlvit.tokens import TOKEN_COUNT, TOKEN_SPECS, TokenEncoder

ROOT = Path(__file__).parents[2]
PREDICATES = LabelMap(["on", "ride"])
# COCO's annotation of the image 403817.
CAT_BOX = np.array([54, 58, 335, 375])


@pytest.fixture(scope="module")
def locations(datasets, tmp_path_factory):
    root = tmp_path_factory.mktemp("search")
    (root / "images").mkdir()
    for name, number in (("bus", 460347), ("cat", 403817)):
        shutil.copy(datasets / f"coco/val2017/{number:012}.jpg", root / f"images/{name}.jpg")
    (root / "images/empty.jpg").touch()
    return {"images": root / "images", "index_dir": root / "index"}


@pytest.fixture(scope="module")
def searcher(locations):
    return load_searcher(**locations)


@pytest.fixture
def indexed_locations(searcher, locations, monkeypatch):
    """Fails the test if it encodes an image."""
    monkeypatch.setattr(TokenEncoder, "encode_image", lambda *_: pytest.fail("encoded an image"))
    return locations


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("? riding a horse", ("?", "ride", "horse")),
        ("a * riding a horse", ("?", "ride", "horse")),
        ("person riding a ?", ("person", "ride", "?")),
        ("a tall person * the horse", ("tall person", "?", "horse")),
        ("person,*,horse", ("person", "?", "horse")),
        ("person,on,*", ("person", "on", "?")),
        ("person riding a horse?", ("person", "ride", "horse")),
    ],
)
def test_any_one_part_may_be_a_wildcard(text, expected):
    assert parse_wildcard_query(text, PREDICATES)[:3] == expected


@pytest.mark.parametrize("text", ["? on *", "?,?,horse", "person,?,", "person ? a", "?", "", "*?"])
def test_incomplete_query_is_rejected(text):
    with pytest.raises(InputError):
        parse_wildcard_query(text, PREDICATES)


def test_leading_arguments_are_queries_unless_they_exist(tmp_path):
    (directory := tmp_path / "my images").mkdir()
    arguments = ["--query", "cat on mat", "dog,on,mat", str(directory), str(tmp_path)]
    options = SearchOptions.of(**SearchOptions.parse(arguments))
    assert options.query == ("cat on mat", "dog,on,mat")
    assert options.images == (str(directory), str(tmp_path))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["."], "Give a query"),
        (["cat on mat"], "at least one image"),
        (["cat on mat", "my images"], "my images does not exist"),
        (["cat on mat", ".", "--top", "0"], "--top 0"),
        (["cat on mat", ".", "--output", "labels.json"], "not an earlier output"),
        (["cat on mat", ".", "--contact-sheet", "photo.jpg"], "not an earlier output"),
        (["cat on mat", ".", "--contact-sheet", "sheet.pdf"], "must be a .png or .jpg"),
        (["cat on mat", ".", "--contact-sheet", "a.png", "--output", "a.png"], "different files"),
    ],
)
def test_invalid_flags_are_rejected(tmp_path, monkeypatch, arguments, expected):
    monkeypatch.chdir(tmp_path)
    Path("labels.json").write_text('{"queries": ["cat on mat"]}')
    Image.new("RGB", (4, 4)).save("photo.jpg")
    with pytest.raises(InputError, match=expected):
        SearchOptions.of(**SearchOptions.parse(arguments))


def test_entry_with_all_tokens_reproduces_the_adapter(monkeypatch):
    monkeypatch.setattr(entries, "ENTRY_TOKEN_COUNT", TOKEN_COUNT)
    scorer = entries.EntryScorer.from_run(load_search_run(None))
    rng = np.random.default_rng(0)
    tokens = {
        name: rng.normal(0, 0.3, spec.shape).astype(spec.dtype.as_numpy_dtype)
        for name, spec in TOKEN_SPECS.items()
    }
    tokens["boxes"] = np.sort(rng.random((TOKEN_COUNT, 2, 2), np.float32), axis=1).reshape(-1, 4)
    text_embeddings = scorer.embed_names(["person", "horse"])
    batch = scorer.compute_entry(tokens, (640, 480))[None]
    linear_logits = scorer.compute_linear_logits(batch, text_embeddings)
    [actual] = scorer.add_context_offsets(batch, text_embeddings, linear_logits)
    tensors = tf.nest.map_structure(tf.constant, (tokens, text_embeddings))
    expected = scorer.compute_logits(*tensors).numpy()
    np.testing.assert_allclose(np.sort(actual, axis=0), np.sort(expected, axis=0), atol=0.03)


def test_queries_rank_their_own_image_first(searcher, capfd):
    cat, bus = searcher(["kitten next to a laptop", "bus on a road"]).queries
    assert [match.image.name for match in cat.matches] == ["cat.jpg", "bus.jpg"]
    assert [match.image.name for match in bus.matches] == ["bus.jpg", "cat.jpg"]
    assert compute_iou(np.array(cat.matches[0].subject.box), CAT_BOX) > 0.7
    assert 1 >= bus.matches[0].score > 0.5 > bus.matches[1].score >= 0
    assert len(searcher.last_update.errors) == 1
    assert capfd.readouterr() == ("", "")


def test_relationship_affects_the_score(searcher):
    on, under = searcher(["bus,on,road", "bus,under,road"]).queries
    assert on.matches[0].score > 1.5 * under.matches[0].score


@pytest.mark.parametrize("query", ["? on road", "bus ? road", "bus on ?"])
def test_wildcard_is_replaced_by_a_name(searcher, query):
    [match] = searcher(query, top=1).queries[0].matches
    assert match.text in ("bus on road", "bus on street")


def test_limits_cut_the_list(searcher):
    for limits in ({"top": 1}, {"min_score": 0.5}, {"shortlist_size": 1}):
        [match] = searcher("bus on road", **limits).queries[0].matches
        assert match.image.name == "bus.jpg"
    results = searcher("bus on road", min_score=1)
    assert "no matches" in str(results) and results.to_image().width > 0


def test_batched_and_concurrent_queries_match_single_ones(searcher):
    queries = ["? on road", "cat near laptop", "bus on road"] * 3
    with ThreadPoolExecutor(3) as pool:
        singles = [results.queries[0] for results in pool.map(searcher, queries)]
    for actual, expected in zip(searcher(queries).queries, singles, strict=True):
        scores = ([match.score for match in result.matches] for result in (actual, expected))
        np.testing.assert_allclose(*scores, atol=1e-4)


def test_index_takes_under_100_kb_per_image(searcher):
    assert searcher.index_path.stat().st_size < 2 * 100_000


def test_command_writes_matches_and_a_sheet_that_is_not_indexed(indexed_locations, tmp_path, capfd):
    sheet = indexed_locations["images"] / "sheet.jpg"
    flags = {"output": tmp_path / "matches.json", "contact_sheet": sheet, **indexed_locations}
    for _ in range(2):
        search(query="bus on a road", **flags)
        assert "2 image(s): 0 newly indexed, 0 removed, 1 skipped" in capfd.readouterr().err
    [result] = json.loads(flags["output"].read_text())["queries"]
    assert result["query"] == ["bus", "on", "road"]
    best = result["matches"][0]
    assert best["image"] == str(indexed_locations["images"] / "bus.jpg")
    assert len(best["subject"]["box"]) == len(best["object"]["box"]) == 4
    with Image.open(sheet) as image:
        assert image.width > 640


def test_dsr_run_ranks_with_the_same_index(indexed_locations):
    searcher = load_searcher(model_checkpoint=ROOT / "dsr/pretrained", **indexed_locations)
    assert searcher("bus on road").queries[0].matches[0].image.name == "bus.jpg"


def test_invalid_query_is_reported_before_indexing(locations, tmp_path):
    with pytest.raises(InputError, match="too long"):
        search(
            query="a b c d e f g " * 3 + ",on,road", images=locations["images"], index_dir=tmp_path
        )
    assert not list(tmp_path.iterdir())


def test_closed_vocabulary_run_is_rejected():
    with pytest.raises(InputError, match="cannot be used for search"):
        load_search_run(ROOT / "tests/released/1/interrupted")


def test_mean_average_precision_of_hand_worked_ranking():
    metrics = compute_mean_average_precision(np.array([[3, 2, 1]]), np.array([[False, True, True]]))
    assert metrics == pytest.approx({"mAP": (1 / 2 + 2 / 3) / 2, "interpolated mAP": 2 / 3})
