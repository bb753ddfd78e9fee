import numpy as np
import pytest
from PIL import Image

from data.boxes import compute_iou, list_ordered_pairs
from data.errors import InputError
from data.store import Store
from experiments.reference.kern import ReferenceObjectGraph, ReferenceRelationGraph
from experiments.speed.scenes import generate_scene
from kern.batches import sample_detected_pairs, sample_ground_truth_pairs
from kern.config import Options
from kern.evaluate import evaluate
from kern.export import export
from kern.layers import ObjectGraph, RelationGraph
from kern.predict import predict
from kern.train import train
from tests.models import TINY_FLAGS, load_latest_weights
from tests.saved_model_client import call_saved_model
from visrel.detector import config as detector_config
from visrel.run_folder import Manifest, RunDirectory


def copy_weights(graph, reference):
    graph_weights = {
        weight.path.partition("/")[2].replace("classifier_", "classifier/"): weight
        for weight in graph.weights
    }
    for weight in reference.weights:
        source = graph_weights["/".join(weight.path.split("/")[-2:])]
        weight.assign(source.numpy().reshape(weight.shape))


@pytest.mark.parametrize("steps", [1, 3])
def test_object_and_relation_graphs_match_reference_implementation(steps):
    rng = np.random.default_rng(steps)
    features, union_features = (rng.normal(size=(count, 5)).astype("f") for count in (4, 12))
    cooccurrence, prior = rng.random((3, 3), "f"), rng.integers(0, 3, (3, 3, 7)).astype("f") / 7
    labels, pairs = rng.integers(0, 3, 4, np.int32), list_ordered_pairs(4)
    cases = [
        (
            ObjectGraph(6, 6, steps, False),
            (features[None], np.ones((1, 4), bool), cooccurrence),
            ReferenceObjectGraph(6, 3, steps),
            (features, cooccurrence),
        ),
        (
            RelationGraph(6, 6, steps, False),
            (features[None], union_features[None], pairs[None], prior[*labels[pairs].T][None]),
            ReferenceRelationGraph(6, 7, steps),
            (features, union_features, pairs, prior[*labels[pairs].T]),
        ),
    ]
    for graph, inputs, reference, reference_inputs in cases:
        actual = graph(*inputs)[0]
        reference(*reference_inputs)
        copy_weights(graph, reference)
        np.testing.assert_allclose(actual, reference(*reference_inputs), atol=1e-5)


@pytest.mark.parametrize("seed", range(10))
def test_sampled_pairs_are_consistent_with_ground_truth(seed):
    rng = np.random.default_rng(seed)
    scene = generate_scene(rng, "", 8)
    ground_truth = set(map(tuple, (scene.relations + np.array([0, 1, 0])).tolist()))
    annotated_pairs = {relation[::2] for relation in ground_truth}
    relations = list(map(tuple, sample_ground_truth_pairs(scene, 16, rng).tolist()))
    assert len({relation[::2] for relation in relations}) == 16
    assert 0 < sum(predicate_id > 0 for _, predicate_id, _ in relations) <= 4
    for relation in relations:
        assert relation in ground_truth if relation[1] else relation[::2] not in annotated_pairs

    boxes = np.concatenate([scene.boxes[::-1] + 1, [[0, 0, 2, 2]]])
    labels, relations = sample_detected_pairs(scene, boxes, 64, True, rng)
    assert labels.tolist() == [*(scene.labels[::-1] + 1), 0]
    triplets = {
        (labels[subject_index] - 1, predicate_id - 1, labels[object_index] - 1)
        for subject_index, predicate_id, object_index in relations
        if predicate_id
    }
    assert triplets and triplets <= set(map(tuple, scene.triplets.tolist()))
    assert all(compute_iou(*boxes[relation[::2]]) > 0 for relation in relations if not relation[1])


def test_flag_names_of_released_code_are_parsed():
    command = (
        "-m sgcls -b 2 -lr 1e-5 -adam -clip 5 -nepoch 13 -use_ggnn_obj -ggnn_rel_hidden_dim 64"
    )
    options = Options.of(**Options.parse(command.split()))
    assert (options.mode, options.learning_rate, options.opt) == ("sgcls", 2e-5, "adam")
    assert (options.ggnn_rel_hidden_dim, options.weight_decay) == (64, 0)


def test_staged_training_predicts_scene_graphs_without_input_boxes(shapes, tmp_path):
    recipe, run = tmp_path / "detector.flags", tmp_path / "run"
    recipe.write_text("--recipe shapes --epochs 3 --batch-size 2")
    flags = TINY_FLAGS["kern"] | {
        "mode": "sgdet",
        "detector": recipe,
        "epochs": 1,
        "sgcls_epochs": 0,
    }
    flags |= {"data_dir": shapes, "mirror": False, "image_size": 112, "pooling_dim": 24}
    train(**flags, save_dir=run)
    detector_weights = load_latest_weights(run / "stages/detector")
    best_checkpoint = run / "stages/detector/best.safetensors"
    assert best_checkpoint.exists()
    assert "fc6/kernel" in detector_weights
    assert "union_fc6/kernel" in load_latest_weights(run)
    with pytest.raises(InputError, match="has --image-size 112"):
        train(
            **flags | {"detector": best_checkpoint.parent, "image_size": 96},
            save_dir=tmp_path / "other",
        )

    report = evaluate(model_checkpoint=run, data_dir=shapes / "test", chart=tmp_path / "chart.png")
    assert {"predcls/R@20", "sgcls/mR@50", "sgdet_unconstrained/R@100"} <= report.baseline.keys()
    assert Image.open(tmp_path / "chart.png").width > 300

    Store(shapes / "test").read_image(0).resize((300, 260)).save(tmp_path / "image.png")
    [record] = predict(model_checkpoint=run, images=tmp_path / "image.png", top=3)
    export(model_checkpoint=run, export_dir=tmp_path / "exported")
    [outputs] = call_saved_model(tmp_path / "exported", [{"image": tmp_path / "image.png"}])
    expected_boxes = [entry["box"] for entry in record["objects"]]
    np.testing.assert_allclose(outputs["boxes"], expected_boxes, atol=0.06)
    expected_scores = [relationship["score"] for relationship in record["relationships"]]
    np.testing.assert_allclose(outputs["scores"][:3], expected_scores, rtol=1e-3)


def test_new_vocabulary_combines_init_from_weights_with_new_detector(shapes, tmp_path, monkeypatch):
    stages = []
    monkeypatch.setattr("visrel.training.loop.train", lambda _, options, __: stages.append(options))
    for name, model_name in {"detector": "detector", "old": "kern"}.items():
        options_type = Options if model_name == "kern" else detector_config.Options
        stored_options = options_type.of(recipe="shapes", image_size=64).serialize_options()
        run_directory = RunDirectory(tmp_path / name)
        classes = Store(shapes / "train").vocabulary.objects
        run_directory.start(
            Manifest(model_name, stored_options, list(classes[name == "old" :]), [], []), {}
        )
        run_directory.best.touch()
    flags = {"recipe": "shapes", "data_dir": shapes, "save_dir": tmp_path / "new"}
    with pytest.raises(InputError, match="lacks red circle"):
        train(**flags, init_from=tmp_path / "old")
    train(**flags, init_from=tmp_path / "old", detector=tmp_path / "detector")
    assert [
        (stage.mode, stage.image_size, stage.init_from, stage.frozen_from) for stage in stages
    ] == [
        ("sgcls", 64, tmp_path / "old", tmp_path / "detector"),
        ("sgdet", 64, tmp_path / "new/stages/sgcls", None),
    ]
