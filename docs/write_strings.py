"""Writes the tasks of Dehghani et al. to the folders copy/, reverse/ and addition/.

Each has train.csv, with up to 20 digits; test.csv, with 20; and the longer 40.csv and 200.csv.
"""

import random
from pathlib import Path


def example(task: str, length: int) -> str:
    a, b = ("".join(random.choices("0123456789", k=length)) for _ in range(2))
    if task != "addition":
        return f"{a},{a if task == 'copy' else a[::-1]}\n"
    a, b = a[: length // 2], b[: length // 2]  # Lowest digit first
    total = str(int(a[::-1]) + int(b[::-1])).zfill(len(a) + 1)
    return f"{a}+{b},{total[::-1]}\n"


random.seed(1)
training = random.choices(range(2, 21), k=100_000)
files = {"train": training, "test": [20] * 500, "40": [40] * 500, "200": [200] * 100}
for task in ("copy", "reverse", "addition"):
    Path(task).mkdir(exist_ok=True)
    for name, lengths in files.items():
        rows = "".join(example(task, length) for length in lengths)
        Path(task, f"{name}.csv").write_text("question,answer\n" + rows)
