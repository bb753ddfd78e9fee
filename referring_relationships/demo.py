"""`python -m referring_relationships.demo`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from data.common.files import write_json
from data.common.flags import Flags, flag
from data.detections import Detections
from data.prepare import prepare
from data.store import FILE_NAME, Store
from referring_relationships.evaluate import evaluate
from referring_relationships.train import train
from visrel.metrics.report import Report
from visrel.startup import run_model_command


@dataclass(frozen=True, kw_only=True)
class DemoOptions(Flags):
    data_dir: Path = flag(Path("datasets/shapes"), "the directory for the generated scenes")
    save_dir: Path = flag(Path("runs/demo"), "the directory for the run and its visualization")
    num_images: PositiveInt = flag(1000, "the number of training scenes to generate")
    epochs: PositiveInt = flag(8, "the number of training epochs")


def demo(**flags: Any) -> Report:
    """Generates scenes, trains and evaluates SSAS on them, and visualizes sample queries.

    Takes the fields of `DemoOptions`. Returns the report for the test split.
    """
    options = DemoOptions.of(**flags)
    data_path, run_path = options.data_dir, options.save_dir
    for split, divisor in (("train", 1), ("val", 10), ("test", 5)):
        if not (data_path / split / FILE_NAME).exists():
            image_count = max(options.num_images // divisor, 1)
            prepare(format="shapes", save_dir=data_path, split=split, num_images=image_count)
    train(recipe="shapes", data_dir=data_path, save_dir=run_path, epochs=options.epochs)
    report = evaluate(model_checkpoint=run_path, data_dir=data_path / "test")

    from data.common import visualization
    from referring_relationships.paper import PAPER
    from visrel.inference.scene_graphs import create_objects
    from visrel.run_folder import load_run

    test_store = Store(data_path / "test")
    samples = PAPER.draw_sample_predictions(load_run(PAPER, run_path), test_store)
    visualization.stack_vertically(samples).save(run_path / "queries.png")
    test_store.read_image(0).save(run_path / "scene.png")
    ground_truth = Detections.from_scene(test_store[0], test_store.vocabulary.objects)
    write_json(run_path / "boxes.json", [entry.to_dict() for entry in create_objects(ground_truth)])
    print(f"Test queries with their heatmaps: {run_path / 'queries.png'}")
    print(f"Sample inputs for predict: {run_path / 'scene.png'} and {run_path / 'boxes.json'}")
    return report


if __name__ == "__main__":
    run_model_command(demo, DemoOptions)
