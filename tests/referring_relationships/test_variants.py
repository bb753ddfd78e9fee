import json
import shutil

import numpy as np
import pytest
from PIL import Image

from data.errors import InputError
from data.scene import Scene
from data.store import Store
from referring_relationships.batches import mask_query_entities
from referring_relationships.config import Options
from referring_relationships.evaluate import evaluate
from referring_relationships.model import build_head
from referring_relationships.predict import predict
from referring_relationships.priors import compute_statistical_shifts
from referring_relationships.shifts import shifts
from referring_relationships.train import train
from tests.fidelity import golden


def test_statistical_shift_moves_attention_by_annotated_offset():
    # The object is three cells to the right of the subject, and one below.
    scene = Scene.from_lists("", (14, 14), [[2, 2, 4, 4], [5, 3, 7, 5]], [0, 0], [[0, 0, 1]])
    args = Options.of(recipe="shapes", model="statistical-shift", num_predicates=1)
    head = build_head(args, (14, 14, 64), {"shifts": compute_statistical_shifts([scene], 1, 14)})
    layer, impulse = head.get_layer("shifts"), np.zeros((1, 2, 14, 14), np.float32)
    impulse[:, :, 7, 7] = 1
    shifted = layer.apply_shifts(impulse, layer.gather_kernels(np.zeros(1, int))).numpy()[0]
    peaks = [np.unravel_index(heatmap.argmax(), (14, 14)) for heatmap in shifted]
    assert peaks == [(8, 10), (6, 4)]
    assert not layer.trainable_weights


def test_entity_masking_applies_rates_and_masked_classes():
    triplets = np.tile([[0, 1, 2], [3, 1, 0]], (500, 1))
    masked = mask_query_entities(triplets, 9, (0.3, 0), [2], np.random.default_rng(0))
    assert (masked[:, 0] == 9).mean() == pytest.approx(0.3, abs=0.05)
    assert masked[:2, 1:].tolist() == [[1, 9], [1, 0]]


def test_discovery_run_supports_unknown_entities_chains_and_visualizations(shapes, tmp_path):
    run_path, image_path = tmp_path / "run", tmp_path / "scene.png"
    train(
        recipe="shapes",
        discovery=True,
        input_dim=48,
        epochs=3,
        train_steps_per_epoch=1,
        iterations=1,
        data_dir=shapes,
        save_dir=run_path,
    )
    report = evaluate(
        model_checkpoint=run_path, data_dir=shapes / "test", breakdown=tmp_path / "breakdown.json"
    )
    assert {"no_subject/subject_iou_0.5", "no_entities/object_iou_0.5"} <= report.metrics.keys()
    for table in json.loads((tmp_path / "breakdown.json").read_text()).values():
        losses, counts = np.transpose([(row["loss"], row["queries"]) for row in table.values()])
        assert np.average(losses, weights=counts) == pytest.approx(report.metrics["loss"])

    Store(shapes / "test").read_image(0).save(image_path)
    flags = {"model_checkpoint": run_path, "images": image_path, "output_dir": tmp_path}
    [record] = predict(**flags, query="?,above,red square", show_iterations=True)
    assert record["queries"][0]["query"] == ["?", "above", "red square"]
    [record] = predict(**flags, chain="red circle, above, ?, left of, blue square")
    assert [entity["name"] for entity in record["chain"]] == ["red circle", "?", "blue square"]
    shifts_path = shifts(model_checkpoint=run_path, output=tmp_path / "shifts.png")
    assert Image.open(shifts_path).width > 800
    with pytest.raises(InputError, match="entity,predicate,entity"):
        predict(**flags, chain="red circle,above")


def test_released_command_line_trains_from_released_checkpoint(tmp_path, capsys):
    dataset = tmp_path / "train"
    dataset.mkdir()
    for name in ("images.hdf5", "dataset.hdf5"):
        shutil.copyfile(
            golden.get_golden_path(f"referring_relationships/tiny/{name}"), dataset / name
        )
    checkpoint = golden.get_golden_path("referring_relationships/checkpoint_ssas/model.h5")
    saved_flags = json.loads(checkpoint.with_name("args.json").read_text())
    size_flags = [
        f"--{name} {value}"
        for name, value in saved_flags.items()
        if name.startswith(("num_", "nb_", "conv_predicate")) or name.endswith("_dim")
    ]
    command_line = f"""
        --workers 8 --epochs 1 --dropout 0. --conv-im-kernel 0 --use-predicate 1
        {" ".join(size_flags)}
        --categorical-predicate --iterations 1 --model-checkpoint {checkpoint}
        --train-data-dir {dataset} --val-data-dir {dataset} --test-data-dir {dataset}
        --use-models-dir --models-dir {tmp_path}
    """
    train(**Options.parse(command_line.split()))
    assert (tmp_path / "0/best.safetensors").exists()
    assert "subject_iou_0.5" in capsys.readouterr().out.partition("Best:")[2].partition("metric")[2]
