"""Reading puzzles, and `solve`."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from conftest import PUZZLES, write_csv
from hypothesis import given
from hypothesis import strategies as st

import utm
from test_utm import SHARED, command, launch, needs_shared, refusal, seeded, text
from utm_extras.commands.solve import SHIPPED
from utm_extras.data.grids import SIDES, box_shape
from utm_extras.data.puzzles import read_any_size, read_puzzles
from utm_extras.data.tables import decode
from utm_extras.data.task import SYMBOLS
from utm_extras.scoring.paths import is_shortest

QUESTION, ANSWER = map(text, PUZZLES[0])


def grid(row, rule=""):
    return lambda p, a: ((rule + (row + "\n") * 3) * 3).format(*p)


LAYOUTS = [
    lambda p, a: p,
    lambda p, a: f"{p}\n{a}",
    lambda p, a: f"Puzzle #2: {p}  # a comment",
    lambda p, a: p.replace(".", "0") + "  11.9 1.2",
    lambda p, a: f'17;{a};"{p}";hard',
    lambda p, a: ",".join(p.replace(".", "0")),
    lambda p, a: " ".join(p) + f",{a}",
    lambda p, a: "Grid 01\n" + grid("{}" * 9)(p, a),
    lambda p, a: grid("{}" * 9)(p, a) + "Solution:\n" + grid("{}" * 9)(a, a),
    lambda p, a: "[Puzzle]\n" + grid("{}" * 9)(p, a) + "[PencilMarks]\n12,3,,45\n[Puzzle]",
    lambda p, a: "# 12\n" + grid("| {} {} {} " * 3 + "|", ".---+---.\n")(p, a),
    lambda p, a: grid(",".join(["{}"] * 9))(p, a).replace(".", "") + "," * 8,
    *[lambda p, a, blank=blank: p.replace(".", blank) + f",{a}" for blank in "_x?*-"],
    *[lambda p, a, blank=blank: grid("{}" * 9)(p.replace(".", blank), a) for blank in "_x-"],
]


@seeded
@given(st.lists(st.sampled_from(LAYOUTS), min_size=1), st.sampled_from(["\n", "\r\n"]))
def test_puzzles_in_any_mix_of_layouts(layouts, newline):
    forms = [layout(*map(text, puzzle)) for layout, puzzle in zip(layouts, PUZZLES)]
    found = read_puzzles("\n".join(forms).replace("\n", newline))
    np.testing.assert_array_equal(found, PUZZLES[: len(forms), 0])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("empty_row", [0, 4, 8])
def test_each_layout_with_an_empty_row(layout, empty_row):
    question = PUZZLES[0, 0].copy()
    question[9 * empty_row :][:9] = utm.BLANK
    np.testing.assert_array_equal(read_puzzles(layout(text(question), ANSWER)), [question])


def test_several_puzzles_on_one_line():
    line = " ".join(map(text, PUZZLES[:3, 0]))
    np.testing.assert_array_equal(read_puzzles(line), PUZZLES[:3, 0])


@pytest.mark.parametrize(
    "bad, cause",
    [
        ("." * 80, "line 2: a Sudoku must have 81 cells"),
        ("55" + "." * 79, "line 2: a digit is repeated"),
        (QUESTION.replace(".", "o") + f",{ANSWER}", "line 2: a cell must be a digit"),
        (QUESTION.replace(".", " ") + f",{ANSWER}", "line 2: the puzzle beside this answer"),
        (grid("{}" * 9)(QUESTION.replace(".", "o"), ""), "line 2: a cell must be a digit"),
        ("Next: " + " ".join(QUESTION), "line 2: there are words among the cells"),
        ("Short: " + QUESTION[:50].replace(".", "0"), "line 2: there are words"),
        (".........\n........", "line 3: the grid from line 2 needs 9 rows"),
        (".........\n" * 8, "the grid from line 2 needs 9 rows"),
        pytest.param(str([[1, 0] * 99] * 999), "line 2: a Sudoku must have 81", id="long JSON"),
        ("x,4.705E+79", "line 2: a spreadsheet rounded"),
    ],
)
def test_a_bad_puzzle_is_refused_by_line(bad, cause):
    with pytest.raises(ValueError, match=cause):
        read_puzzles(f"{QUESTION}\n{bad}")


@needs_shared
def test_users_files():
    folder = SHARED / "data/user-files"
    clean = read_puzzles((folder / "clean.txt").read_text())
    assert len(clean) == 6
    for path in folder.iterdir():
        if path.name.startswith("refuse"):
            with pytest.raises(ValueError, match="line 2: a spreadsheet|line 3: .* 81 cells"):
                read_puzzles(decode(path).read())
        else:
            np.testing.assert_array_equal(read_puzzles(decode(path).read()), clean)

    cases = list(SHARED.glob("data/user-cases/*.*.expected"))
    assert len(cases) >= 5
    for expected in cases:
        found = read_puzzles(decode(expected.with_suffix("")).read())
        assert list(map(text, found)) == expected.read_text().split()


def test_solve_marks_a_wrong_grid(carried, capsys, monkeypatch):
    full = text(PUZZLES[1, 1])
    Path("two.txt").write_text(f"{QUESTION}\n{full}\n", encoding="utf-16")
    command(f"solve {carried[1]} two.txt --test_loops 2")
    wrong, right = (line.split() for line in capsys.readouterr().out.splitlines())
    assert wrong[1:] == ["WRONG", "2"]
    assert right[:2] == [full, "solved"]
    assert all(clue in (".", digit) for clue, digit in zip(QUESTION, wrong[0], strict=True))

    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    with open("two.txt") as file:
        monkeypatch.setattr(sys, "stdin", file)
        command(f"solve {carried[1]} - --test_loops 2")
    first = capsys.readouterr().out.split("\n\n")[0]
    assert "WRONG" in first
    assert first.count("[") == 81 - QUESTION.count(".") + 1
    assert "no such file" in refusal(f"solve {carried[1]} missing.txt")


def test_solve_takes_paths_lists_and_six_by_six(trained):
    run = trained
    puzzles = list(map(text, utm.generate_sudoku().test[:2, 1]))
    Path("two.txt").write_text("\n".join(puzzles))
    solutions = utm.solve(run, puzzles)
    assert solutions == utm.solve(run, Path("two.txt"))
    assert [(s.grid, s.solved) for s in solutions] == [(puzzle, True) for puzzle in puzzles]
    assert utm.draw(solutions[0]).count("+---------+---------+\n") == 4
    assert "must have 36 cells" in refusal(f"solve {run} {QUESTION}")


def test_solve_answers_strings(marking, capsys):
    command(f"solve {marking} cab")
    assert capsys.readouterr().out == "cab!\n"
    assert [solution.grid for solution in utm.solve(marking, ["ab", "ccba"])] == ["ab!", "ccba!"]
    assert "line 1: a character is not among" in refusal(f"solve {marking} abz")


def test_solve_into_head_ends_quietly(trained):
    process = launch(f"solve {trained} {'.' * 36}")
    process.stdout.close()
    assert process.stderr.read() == ""
    assert process.wait() == 0


def patterned(side):
    """The tokens of a full grid, and of that grid with every third cell blank."""
    height, width = box_shape(side)
    row, column = np.divmod(np.arange(side * side), side)
    answer = utm.FIRST_DIGIT + (width * (row % height) + row // height + column) % side
    return np.where((row + 2 * column) % 3, answer, utm.BLANK), answer


@pytest.mark.parametrize("side", SIDES)
def test_the_size_is_read_from_the_puzzle(side):
    question, _ = patterned(side)
    letters = np.array(list(".." + SYMBOLS))[question].reshape(side, side)
    numbers = (question - 1).astype(str).reshape(side, side)
    as_rows = "\n".join(map("".join, letters))
    spaced = "\r\n".join(map(" ".join, numbers))
    for form in (as_rows, as_rows.lower(), "".join(letters.flat), spaced, ",".join(numbers.flat)):
        np.testing.assert_array_equal(read_any_size(f"{form}\n\n{form}"), [question] * 2)


def test_a_fault_is_told_for_the_puzzles_own_size():
    with pytest.raises(ValueError, match="line 1: a digit is repeated"):
        read_any_size("GG" + "." * 254)
    with pytest.raises(ValueError, match="must have 81 cells"):
        read_any_size(QUESTION[1:])


def test_the_shipped_weights_solve_a_hard_puzzle_and_other_sizes(tmp_path):
    hard = "8..........36......7..9.2...5...7.......457.....1...3...1....68..85...1..9....4.."
    [solution] = utm.solve(hard)  # Arto Inkala's, of 2012
    assert solution.solved
    assert solution.grid.startswith("812753649")

    question, answer = ("".join(f"..{SYMBOLS}"[t] for t in grid) for grid in patterned(16))
    [solution] = utm.solve(question)
    assert solution.solved
    assert utm.draw(solution).count("[") == 256 - question.count(".") + 1
    rows = [f"{text(q)},{text(a)}" for q, a in utm.generate_sudoku().test]
    assert command(f"eval {SHIPPED} --data {write_csv(tmp_path, rows)}")["exact_match"] == 1


@needs_shared
def test_the_shipped_weights_keep_their_score():
    flags = f"--data {SHARED}/data/sudoku-extreme-1k/test.csv --test_puzzles 64 --test_loops 512"
    assert command(f"eval {SHIPPED} {flags}")["exact_match"] > 0.85


def test_mazes_are_learned_solved_and_drawn(capsys):
    flags = "--preset maze --data mazes-7 --steps 600 --batch_size 8 --test_loops 128"
    result = command(f"{flags} --test_puzzles 64 --run_dir run")
    assert result["shortest_paths"] == result["exact_match"] > 0.8
    Path("maze.txt").write_text("S #\n# ###\n#   #\n# # #\n  # G\n")
    capsys.readouterr()
    command("solve run maze.txt")
    assert capsys.readouterr().out.startswith("So#  #o####ooo## #o#  #oG solved")
    assert "line 1: a maze must be a square" in refusal("solve run S#G")
    utm.report("run")
    assert "label" in [axes.get_title() for axes in plt.gcf().axes]


def test_any_shortest_path_counts_and_nothing_else_does():
    answers = {"Soo  o  G": 1, "S  o  ooG": 1, "Soo oo  G": 0, "So   o  G": 0, "Soo# o  G": 0}
    grids = np.array([list(answer) for answer in answers]).reshape(-1, 3, 3)
    mazes = np.broadcast_to(np.reshape(list("S       G"), (3, 3)), grids.shape)
    assert is_shortest(mazes, grids).tolist() == list(answers.values())
