import pytest

from data.errors import InputError
from referring_relationships.config import Options, PredictOptions


def parse_options(command_line):
    return Options.of(**Options.parse(command_line.split()))


def test_explicit_flags_override_recipe():
    options = parse_options("--lr 0.5 --recipe cpu --finetune_cnn --heatmap-threshold 0.3 0.5")
    assert (options.lr, options.finetune_cnn, options.w1) == (0.5, True, 7.5)
    assert options.heatmap_threshold == (0.3, 0.5)


def test_recipe_accepts_file_path(tmp_path):
    path = tmp_path / "custom.flags"
    path.write_text("\ufeff# custom\r\n--recipe vrd\r\n--epochs=2  # short\r\n", encoding="utf-8")
    options = Options.of(recipe=path)
    assert (options.epochs, options.iterations) == (2, 3)


@pytest.mark.parametrize("recipe", Options.list_recipes())
def test_serialized_options_round_trip(recipe):
    options = Options.of(recipe=recipe)
    assert Options.of(**options.serialize_options(), log_images=options.log_images) == options


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("--epochs 0", "--epochs 0: .*greater than 0"),
        ("--lr nan", "--lr nan: .*finite"),
        ("--epoch 3", "unrecognized arguments: --epoch"),
        ("--recipe fast", "neither a file nor one of"),
        ("--output-dim 28", "--output-dim 28 contradicts --input-dim 224"),
        ("--cnn vgg --hidden-dim 1024", "contradicts the backbone's 512 channels"),
        ("--cnn vgg --feat-map-layer activation_40", "has no layer activation_40"),
    ],
)
def test_invalid_flags_are_rejected(command_line, message):
    with pytest.raises(InputError, match=message):
        parse_options(command_line)


def test_repeated_flag_does_not_consume_positional_arguments():
    flags = PredictOptions.parse(["a.jpg", "--query", "a,b,c", "b.jpg", "--query", "d,e,f"])
    assert flags == {"query": ["a,b,c", "d,e,f"], "images": ["a.jpg", "b.jpg"]}
