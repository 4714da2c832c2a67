"""All that is not the paper. Use it through `python utm.py` and `import utm`.

    settings   config, presets
    models     variants, blocks, positions, houses, carried, candidates
    training   loss, pool, arc, runs, pods, buckets, migration
    data       data, tables, sudoku, strings, arrays, retest
    commands   solve, puzzles, scores, votes, results, report, figures, findings

seams.py lists the names of utm.py that these replace.
"""

import utm  # noqa: F401  (It loads the rest, so that any module here can be imported first.)
