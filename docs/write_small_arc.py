"""Writes arc-small/, the 25 ARC tasks whose grids are at most 5 x 5, with URM's builder.

Run it beside clones of github.com/UbiquantAI/URM (41de2c3) and github.com/fchollet/ARC-AGI
(3990304), after `pip install argdantic pydantic`.
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, "URM")
from data import build_arc_dataset as builder

challenges = {}
solutions = {}
for path in sorted(Path("ARC-AGI/data/training").glob("*.json")):
    task = json.loads(path.read_text())
    grids = [grid for pair in task["train"] + task["test"] for grid in pair.values()]
    if all(len(grid) <= 5 and len(grid[0]) <= 5 for grid in grids):
        challenges[path.stem] = task
        solutions[path.stem] = [pair["output"] for pair in task["test"]]
Path("arc_small-challenges.json").write_text(json.dumps(challenges))
Path("arc_small-solutions.json").write_text(json.dumps(solutions))

builder.ARCMaxGridSize = 6  # The canvas, which is 30 x 30 for all of ARC
names = {"input_file_prefix": "arc", "subsets": ["small"], "test_set_name": "small"}
builder.convert_dataset(builder.DataProcessConfig(**names, output_dir="arc-small", num_aug=30))
