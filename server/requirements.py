"""Prints the requirements of an image that only serves: python server/requirements.py cpu|gpu"""

import sys
import tomllib
from pathlib import Path

TRAINING_PACKAGES = ("torch", "onnxscript", "pymetis")
MARKER_OPERATORS = {"cpu": "!=", "gpu": "=="}  # the operator in the platform markers of each device's wheels

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for line in project["dependencies"] + extras["postgres"] + extras["text"]:
    requirement, _, marker = line.partition(";")
    if not requirement.startswith(TRAINING_PACKAGES) and (
        not marker or MARKER_OPERATORS[sys.argv[1]] in marker
    ):
        print(requirement)
