"""The extras' tests share the helpers and fixtures of test_utm.py."""

import itertools

import pytest

import utm
from test_utm import PUZZLES, TINY, caches, configure, own_folder, text, trained  # noqa: F401

ROWS = [f"{text(question)},{text(answer)}" for question, answer in PUZZLES]
CARRIED = "--preset laptop --hidden_size 8 --layers 1 --max_ponder_steps 2 --batch_size 4 --pool 3"
CARRIED += " --forward_only_loops 1 --segments 3 --test_loops 6 --test_puzzles 6"
CARRIED += " --steps 40 --warmup_steps 5"
CARRIED += " --log_interval 4 --checkpoint_interval 10 --eval_interval 20 --eval_puzzles 6"


def write_csv(folder, train, test=None, header="question,answer", **encoding):
    folder.mkdir(exist_ok=True)
    for name, rows in (("train", train), ("test", test or train)):
        (folder / f"{name}.csv").write_text("\n".join([header, *rows]) + "\n", **encoding)
    return str(folder)


def load(source, **flags):
    return utm.load_data(utm.Config(data=source, **flags))


@pytest.fixture(scope="session")
def carried(tmp_path_factory):
    """The flags of a run with every part of the laptop preset, and that run's finished folder."""
    rows = [f"{row},{rating}" for rating, row in enumerate(ROWS)]
    data = write_csv(
        tmp_path_factory.mktemp("sudoku"), rows[10:], rows[:10], "question,answer,rating"
    )
    folder = tmp_path_factory.mktemp("run")
    utm.train(configure(f"{CARRIED} --data {data} --run_dir {folder}"))
    return f"{CARRIED} --data {data}", folder


@pytest.fixture(scope="session")
def marking(tmp_path_factory):
    """A run that has learned to put "!" after a word of 2 to 4 letters."""
    words = ["".join(w) for n in (2, 3, 4) for w in itertools.product("abc", repeat=n)]
    rows = [f"{word},{word}!" for word in words]
    test = rows[::9]
    data = write_csv(tmp_path_factory.mktemp("words"), [r for r in rows if r not in test], test)
    flags = f"{TINY} --data {data} --batch_size 16 --steps 80 --lr 2e-2 --warmup_steps 5"
    return utm.train(configure(f"{flags} --run_dir {tmp_path_factory.mktemp('run')}"))["run_dir"]
