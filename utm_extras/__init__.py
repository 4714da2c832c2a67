"""All that is not the paper. Use it through `python utm.py` and `import utm`.

Imports go one way: these modules import utm.py, and replace nothing in it. They subclass its
Config, Task, Model and Run, and recipe.py hands `utm.train` their parts. The names below are all
that utm.py asks for.
"""

from utm_extras.commands.dispatch import dispatch, main
from utm_extras.commands.report import report
from utm_extras.commands.solve import draw, solve
from utm_extras.data.sources import read_data
from utm_extras.recipe import Config
from utm_extras.runs.earlier import as_npz, upgrade

__all__ = [
    "Config",
    "as_npz",
    "dispatch",
    "draw",
    "main",
    "read_data",
    "report",
    "solve",
    "upgrade",
]
