"""Runs the flags of each paper's released scripts, followed by flags that make the model small."""

import importlib
import json
import re

import numpy as np
import pytest

import dsr.config
import kern.config
import reasoning.config
import referring_relationships.config
import visrel.detector.config
from data.common.flags import Flags
from data.errors import InputError
from tests.models import get_command

PACKAGES = dsr, kern, reasoning, referring_relationships, visrel.detector

KERN_GRAPH = (
    "-use_ggnn_{0} -ggnn_{0}_time_step_num 3 -ggnn_{0}_hidden_dim 512 -ggnn_{0}_output_dim 512 "
    "-use_{0}_knowledge -{0}_knowledge prior_matrices/{0}_matrix.npy"
)
REFERRING_SHARED_FLAGS = """
    --workers 8 --lr 0.0001 --opt rms --loss-func weighted --w1 7.5 --dropout 0.
    --heatmap-threshold 0.5 --hidden-dim 1024 --cnn resnet --nb-conv-im-map 0 --conv-im-kernel 0
    --feat-map-dim 14 --feat-map-layer activation_40 --iterations 3 --model ssas --use-predicate 1
    --output-dim 14 --categorical-predicate --use-internal-loss
"""
REFERRING_IMAGE_FLAGS = """
    --patience 3 --embedding-dim 512 --num-predicates 70 --num-objects 100 --nb-conv-att-map 6
    --conv-predicate-kernel 7 --conv-predicate-channels 10 --internal-loss-weight 1. --finetune-cnn
"""
REFERRING_FLAGS = {
    "vrd": f"{REFERRING_IMAGE_FLAGS} --epochs 30 --lr-reduce-rate 0.7 --batch-size 16",
    "visual-genome": f"{REFERRING_IMAGE_FLAGS} --epochs 50 --lr-reduce-rate 0.8 --batch-size 64",
    "clevr": """
        --epochs 25 --patience 4 --lr-reduce-rate 0.8 --batch-size 32 --num-predicates 6
        --num-objects 48 --nb-conv-att-map 4 --conv-predicate-kernel 5 --conv-predicate-channels 5
        --internal-loss-weight 2.
    """,
}


def parse_options(options_type, command_line):
    return options_type.of(**options_type.parse(command_line.split()))


def run_script(module, script_flags, rejected_names, extra_flags):
    """Checks that the error lists exactly `rejected_names`, and runs the command without them."""
    package, _, command_name = module.rpartition(".")
    config = importlib.import_module(f"{package}.config")
    options_type = config.Options if command_name == "train" else config.EvaluateOptions
    if rejected_names:
        with pytest.raises(InputError, match="Unsupported flags") as error:
            options_type.parse(script_flags.split())
        listed_names = " ".join(re.findall(r"\. ((?:[-\w.]+, )*[-\w.]+):", str(error.value)))
        assert set(re.split(",? ", listed_names)) == set(rejected_names.split())
    for name in rejected_names.split():
        pattern = rf"(?<!\S){re.escape(name).replace(r'\-', '[-_]')}(?!\S)(\s+[^-\s]\S*)?"
        script_flags = re.sub(pattern, "", script_flags)
    flags = options_type.parse(f"{script_flags} {extra_flags}".split())
    return get_command(package, command_name)(**flags)


def read_stored_options(run_directory):
    return json.loads((run_directory / "run.json").read_text())["options"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", REFERRING_FLAGS)
def test_referring_relationships_scripts(name, shapes):
    options_type = referring_relationships.config.Options
    script_flags = REFERRING_SHARED_FLAGS + REFERRING_FLAGS[name]
    script_options, recipe_options = (
        parse_options(options_type, flags).serialize_options()
        for flags in (script_flags, f"--recipe {name}")
    )
    unused_names = {"num_objects", "num_predicates", "conv_im_kernel", "feat_map_layer"}
    assert all(
        recipe_options[key] == script_options[key] for key in script_options.keys() - unused_names
    )

    script_flags += "".join(
        f" --{split}-data-dir {shapes / split}" for split in ("train", "val", "test")
    )
    small_flags = (
        "--cnn small --feat-map-layer conv4 --hidden-dim 64 --input-dim 32 --output-dim 4 "
        "--epochs 1 --train-steps-per-epoch 1 --iterations 1 --nb-conv-att-map 2"
    )
    run_script("referring_relationships.train", f"{script_flags} --save-dir run", "", small_flags)
    script_flags = f"--model-checkpoint run --data-dir {shapes}/test --heatmap-threshold 0.5"
    report = run_script(
        "referring_relationships.evaluate", f"{script_flags} --batch-size 16", "", ""
    )
    assert "subject_iou_0.5" in report.metrics


def test_dsr_scripts(shapes, tmp_path):
    script_flags = "--dataset vrd --name VRD_RANK --epochs 10 --print-freq 500 --model_type RANK_IM"
    run_script(
        "dsr.train",
        f"{script_flags} --no_so --no_obj --no_obj_prior --loc_type 0 --learning-rate 2e-5",
        "--dataset --name --print-freq --model-type",
        f"--data-dir {shapes} --save-dir run --epochs 1 --cnn small --short-side 32 --long-side 32 "
        "--hidden-dim 8 --class-vectors random",
    )
    expected_options = {"use_so": False, "use_obj": False, "loc_type": 0, "lr": 2e-5}
    assert expected_options.items() <= read_stored_options(tmp_path / "run").items()
    report = run_script(
        "dsr.evaluate",
        "--dataset vrd --name VRD_RANK --epochs 10 --model_type RANK_IM --no_so --no_obj_prior",
        "--dataset --name --epochs --model-type --no-so",
        f"--data-dir {shapes}/test --model-checkpoint run",
    )
    assert "predicate/R@50" in report.metrics

    predictor, image = dsr.load_predictor("run"), np.zeros((32, 32, 3), np.uint8)
    objects = {"boxes": [[0, 0, 9, 9], [20, 20, 30, 30]], "names": ["red circle", "blue square"]}
    graphs = [predictor(image, **objects, scores=[score, score]) for score in (1, 0.1)]
    assert graphs[0].relationships[0].score == graphs[1].relationships[0].score


def test_kern_scripts(shapes, tmp_path):
    run_script(
        "visrel.detector.train",
        "-b 6 -lr 1e-3 -save_dir checkpoints/vgdet -nepoch 50 -ngpu 3 -nwork 3 -p 100 -clip 5",
        "-ngpu -nwork -p",
        f"--recipe shapes --data-dir {shapes} --no-log-images --image-size 32 -nepoch 1 "
        "-pooling_dim 8 --proposals 8",
    )
    expected_options = {"batch_size": 6, "lr": 6e-3, "clip": 5}
    assert expected_options.items() <= read_stored_options(tmp_path / "checkpoints/vgdet").items()

    previous_run = "checkpoints/vgdet"
    for mode, graphs in {
        "predcls": ["rel"],
        "sgcls": ["obj", "rel"],
        "sgdet": ["obj", "rel"],
    }.items():
        shared_flags = f"-m {mode} -p 100 -clip 5 {' '.join(map(KERN_GRAPH.format, graphs))}"
        shared_flags = shared_flags.replace("512", "8").replace("step_num 3", "step_num 1")
        rejected_names = " ".join(["-p", *(f"-{graph}_knowledge" for graph in graphs)])
        run = f"checkpoints/kern_{mode}"
        run_script(
            "kern.train",
            f"{shared_flags} -tb_log_dir summaries -save_dir {run} -ckpt {previous_run} "
            "-val_size 5000 -adam -b 2 -lr 1e-5",
            f"{rejected_names} -tb_log_dir -val_size",
            f"--data-dir {shapes} -nepoch 1 --pairs 8 --no-mirror",
        )
        assert not (tmp_path / run / "stages").exists()
        report = run_script(
            "kern.evaluate",
            f"{shared_flags} -ckpt {run} -test -b 1 -cache graphs.pkl -save_rel_recall recall.pkl",
            f"{rejected_names} -test -cache -save_rel_recall",
            f"--data-dir {shapes}/test",
        )
        assert {name.partition("/")[0] for name in report.metrics} == {
            mode,
            f"{mode}_unconstrained",
        }
        previous_run = run
    with pytest.raises(InputError, match=r"--ggnn-rel-hidden-dim is 512, but .* with 8"):
        run_script(
            "kern.evaluate",
            f"-ckpt {run} -ggnn_rel_hidden_dim 512",
            "",
            f"--data-dir {shapes}/test",
        )


@pytest.mark.parametrize(("net", "form"), [("res50", "baseline"), ("res50_local", "local")])
def test_reasoning_scripts(net, form, shapes, tmp_path):
    shared_flags = f"--cfg experiments/cfgs/{net}.yml --tag 28_32 --net {net}"
    run_script(
        "reasoning.train",
        "--weight res50.ckpt --imdb ade_train_5 --imdbval ade_mval_5 --iters 320000 "
        f"{shared_flags} --set TRAIN.STEPSIZE [280000,] MEM.ITER 2 MEM.C 4 MEM.FC_C 8 "
        "TRAIN.SCALES (32,) TRAIN.MAX_SIZE 32 TRAIN.USE_FLIPPED False",
        "--weight --imdb --imdbval --iters --cfg --tag TRAIN.STEPSIZE",
        f"--data-dir {shapes} --save-dir run --epochs 1 --cnn small --class-vectors random",
    )
    expected_options = {"form": form, "rounds": 1, "fc_dim": 8, "short_side": 32, "mirror": False}
    assert expected_options.items() <= read_stored_options(tmp_path / "run").items()
    report = run_script(
        "reasoning.evaluate",
        f"--imdb ade_mtest_5 --model run {shared_flags} --visualize --set",
        "--imdb --cfg --tag --net --visualize --set",
        f"--data-dir {shapes}/test",
    )
    assert "class_ap" in report.metrics


@pytest.mark.parametrize("package", [kern, visrel.detector])
@pytest.mark.parametrize(
    ("command_line", "expected_decay"),
    [("-l2 0.5 -adamwd 0", 0.5), ("-adam -adamwd=0.25 -l2 0.5", 0.25), ("-adamwd 0.25", 1e-4)],
)
def test_released_weight_decay_applies_only_to_its_optimizer(package, command_line, expected_decay):
    assert parse_options(package.config.Options, command_line).weight_decay == expected_decay


def test_detector_scales_only_the_released_learning_rate_flag():
    options_type = visrel.detector.config.Options
    assert parse_options(options_type, "-b 4 -lr 0.5").learning_rate == 2
    options = parse_options(options_type, "-b 4 --lr 0.5 -clip 3")
    assert (options.learning_rate, options.clip_norm) == (0.5, 3)


@pytest.mark.parametrize(
    ("options_type", "command_line", "message"),
    [
        (kern.config.Options, "-ckpt vgdet/vg-faster-rcnn.tar", "PyTorch checkpoint"),
        (kern.config.EvaluateOptions, "-ckpt kern_sgdet.tar", "PyTorch checkpoint"),
        (kern.config.EvaluateOptions, "-adam", "only to training"),
        (visrel.detector.config.Options, "-use_ggnn_rel", "kern.train"),
        (dsr.config.Options, "--resume=epoch_4.pth.tar", "--init-from"),
        (reasoning.config.Options, "--net=res101", "--cnn and --form"),
        (reasoning.config.Options, "--set MEM.C", "KEY VALUE pairs"),
        (reasoning.config.Options, "--set MEM.ITER two", "MEM.ITER two is not supported"),
        (reasoning.config.Options, "--set MEM.STD 0.1", "MEM.STD 0.1 is not supported"),
        (referring_relationships.config.Options, "--shuffle", "no effect"),
    ],
)
def test_unsupported_flag_is_rejected_with_advice(options_type, command_line, message):
    with pytest.raises(InputError, match=message):
        options_type.parse(command_line.split())


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.__name__)
def test_released_names_hide_no_flag(package, capsys):
    for options_type in vars(package.config).values():
        if isinstance(options_type, type) and issubclass(options_type, Flags):
            with pytest.raises(SystemExit):
                options_type.parse(["--help"])
            option_lines = " ".join(re.findall(r"^  -.*?(?=  |$)", capsys.readouterr().out, re.M))
            flag_names = set(re.findall(r"--[\w-]+", option_lines))
            assert not flag_names & {*options_type.rejected_flags, *options_type.released_aliases}
            aliases = options_type.released_aliases.values()
            assert {alias.partition("=")[0] for alias in aliases} <= flag_names


def test_omitted_kern_graph_flag_disables_its_component():
    options = kern.config.Options.of(**kern.config.Options.parse(["-use_ggnn_rel"]))
    assert options.use_ggnn_rel
    assert not options.use_rel_knowledge
    assert kern.config.Options.of(**kern.config.Options.parse(["-m", "sgcls"])).use_rel_knowledge
