from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
PACKAGES = ["data_tools", "cganmotion", "landmark_net"]
COMMANDS = [
    f"{script.name} = {package}.commands.{script.name}:main"
    for script in sorted((ROOT / "bin").iterdir())
    for package in PACKAGES
    if (ROOT / package / "commands" / f"{script.name}.py").exists()
]

setup(
    name="prostate-biopsy-models",
    version="0.1.0",
    description="Prostate motion from MR, and boundary landmarks in transrectal ultrasound",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license_expression="MIT",
    python_requires=">=3.14",
    packages=find_packages(include=[f"{package}*" for package in PACKAGES]),
    package_data={"": ["pretrained/*/*.*", "pretrained/*/*/*"]},
    data_files=[("share/prostate-biopsy-models", sorted(p.name for p in ROOT.glob("*.flags")))],
    entry_points={"console_scripts": COMMANDS},
    # Each lower bound is the release that the tests were run with.
    install_requires=[
        "absl-py>=2.5",
        "beautifulsoup4>=4.15",
        "cattrs>=26.2",
        "defusedxml>=0.7.1",
        "filelock>=4.7",
        "google-crc32c>=1.9",
        "h5py>=3.15",
        "highdicom>=0.28.2",
        "joblib>=1.6",
        "keras>=3.16,<4",
        "matplotlib>=3.11",
        "meshio>=5.3.5",
        "nibabel>=5.5",
        "numpy>=2.5,<2.6",  # TensorFlow 2.22 cannot be imported beside 2.6.
        "onnxruntime>=1.32",
        "openpyxl>=3.1.5",
        "pillow>=13.1",
        "pydicom>=3.0.2",
        "pyjpegls>=1.5.1",
        "pynrrd>=1.1.4",
        "python-gdcm>=3.2.6",
        "scikit-image>=0.26",
        "scikit-learn>=1.10",
        "scipy>=1.18",
        "shapely>=2.2",
        "SimpleITK>=2.6",
        "tensorboard>=2.22",
        "tensorflow>=2.22,<3",
        "tf2onnx>=1.18",
        "threadpoolctl>=3.8",
        "tqdm>=4.70",
        "vtk>=9.7",
    ],
    extras_require={
        "gpu": ["tensorflow[and-cuda]>=2.22,<3"],
        "dask": ["distributed>=2027.1"],
        "live": ["pyigtl>=0.3.4"],
        "bench": ["torch>=2.13"],
        "dev": [
            "felupe>=12.9",
            "hypothesis>=6.179",
            "mypy>=2.5,<2.6",
            "pytest>=9.2",
            "pytest-xdist>=3.9",
            "ruff>=0.17.9,<0.18",
        ],
    },
)
