from pathlib import Path

from setuptools import find_packages, setup

PACKAGES = ["data", "visrel", "referring_relationships", "dsr", "kern", "reasoning"]
# They run the pretrained models in int8, and are also the `onnx` extra of the exports.
ONNX_REQUIREMENTS = ["onnx>=1.24", "onnxruntime>=1.32"]

setup(
    name="visrel",
    version="0.1.0",
    description="Four papers on visual relationships, in one Keras toolkit",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license_expression="MIT",
    # TensorFlow has no build for Python 3.15 yet.
    python_requires=">=3.14,<3.15",
    packages=find_packages(include=[pattern for p in PACKAGES for pattern in (p, f"{p}.*")]),
    package_data={"": ["recipes/*.flags", "pretrained/*", "default_classes.txt", "page.*"]},
    entry_points={"console_scripts": ["visrel = visrel.__main__:main"]},
    # Each lower bound is the version that the tests ran on.
    install_requires=[
        "absl-py>=2.5.1",
        "filelock>=4.7",
        "h5py>=3.15.1",  # TensorFlow 2.22 itself excludes 3.16.
        "huggingface-hub>=2.9",
        "ijson>=3.6",
        "keras>=3.16",
        "matplotlib>=3.11.2",
        "numpy>=2.5.5,<2.6",  # TensorFlow 2.22.1 cannot be imported with NumPy 2.6.
        *ONNX_REQUIREMENTS,
        # It decodes HEIC. The wheels of pillow-heif, its superset, contain a GPL encoder.
        "pi-heif>=1.4",
        "pillow>=13.1",
        "platformdirs>=4.16",
        "pydantic>=2.14.4",
        "safetensors>=0.8",
        "scipy>=1.18.1",
        "tensorboard>=2.22",
        "tensorflow>=2.22.1",
        # transformers 5.27 requires <0.24, and users install both packages in one environment.
        "tokenizers>=0.23.3,<0.24",
        "tqdm>=4.70.2",
    ],
    extras_require={
        "benchmark": ["torch>=2.16", "transformers>=5.27"],
        "dev": [
            "hypothesis>=6.179.0",
            "mypy>=2.5",
            "pytest>=9.2",
            "pytest-xdist>=3.9",
            "ruff>=0.17.8",
            "types-tqdm",
        ],
        "gpu": ["tensorflow[and-cuda]>=2.22.1"],
        "onnx": ONNX_REQUIREMENTS,
    },
)
