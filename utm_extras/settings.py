"""The flags that are not the paper's, and what may go with what."""

import dataclasses
import difflib
import math
from collections.abc import Collection
from typing import Any

import utm
from utm import Record, flag, require
from utm_extras import presets

MAX_LENGTH = 2048  # Tokens in a sequence
SINUSOIDS = ("sinusoid", "both_ends", "places")  # The --positions that are added to the state
POSITIONS = ("grid", "houses", "neighbours", *SINUSOIDS)
OF_THE_RUN = {
    "augment",
    "init_from",
    "init_weights",
    "plain_rows",
    "as_is",
    "breakdown",
    "answers",
    "multihost",
}
AUTHORS_FLAGS = {  # Those of utm-jax whose names are nothing like ours
    "--checkpoint_dir": "--run_dir",
    "--run_name": "--run_dir",
    "--resume": "--run_dir",
    "--use_rmsnorm": "--norm rms",
    "--eval_steps": "--eval_puzzles",
    "--test_data_paths": "--data",
}
PRESETS = utm.Config.PRESETS | presets.PRESETS


def widened(name: str, *choices: str) -> str:
    """A flag of utm.py, as it is there, with more choices."""
    [field] = [field for field in dataclasses.fields(utm.Config) if field.name == name]
    others = dict.fromkeys([*field.metadata["choices"], *choices])
    default = str(field.default)
    return flag(default, field.metadata["doc"], *(other for other in others if other != default))


@dataclasses.dataclass(frozen=True, init=False)
class Settings(utm.Config):
    """The paper's settings and the extras'. At their defaults, these change nothing."""

    preset: str = widened("preset", *PRESETS)
    norm: str = widened("norm", "layer")
    data: str = flag(utm.Config.data, "a Hub data set, a folder, a file or generated puzzles")
    run_dir: str = flag("", "a folder or gs:// path; by default named from the flags, in runs/")
    augment: bool = flag(False, "apply a random symmetry to each Sudoku")
    # Other models
    post_norm: bool = flag(False, "normalise after each residual sum, not before each branch")
    inject_input: bool = flag(False, "add the embedded input before every loop")
    positions: str = flag("rope", "how tokens find each other", *POSITIONS)
    position_offsets: int = flag(0, "in training, count sinusoids from a random start below this")
    blind_memory: bool = flag(False, "no RoPE to or from memory, so that it tells no position")
    step_signal: str = flag("learned", "how a loop knows its number", "sinusoid", "none")
    mlp: str = flag("swiglu", "the block's MLP", "convswiglu", "relu", "leaky_relu2")
    qk_norm: bool = flag(True, "normalise queries and keys")
    kv_heads: int = flag(0, "key-value heads that the H heads share; 0 for one each")
    tie_embeddings: bool = flag(False, "read the output with the token embedding")
    causal: bool = flag(False, "a language model: attend only backwards; --data is a text file")
    context: int = flag(512, "bytes per sequence of a text file", low=1, high=MAX_LENGTH)
    forward_only_loops: int = flag(0, "how many of the first loops get no gradient")
    # Carried state
    segments: int = flag(1, "mean optimiser steps that a puzzle's state is carried for", low=1)
    pool: int = flag(1, "batches of carried puzzles, visited in turn", low=1)
    state_noise: float = flag(0.0, "std of the noise added to a carried state in training")
    candidates: bool = flag(False, "a token for each digit of each cell")
    triads: bool = flag(False, "a candidate also reads where its box meets its row and its column")
    hints: bool = flag(False, "in training, show blanks their answers under fading noise")
    test_noise: float = flag(1.0, "std of the noise that takes the place of hints at test time")
    fatigue: float = flag(0.0, "at test time, how strongly hints back new guesses and tire of old")
    halting_head: bool = flag(False, "learn whether a whole answer is right, and stop by that")
    stop_confidence: float = flag(0.9, "a carried puzzle stops once the model is this sure")
    # Starting, reading and running
    init_from: str = flag("", "a run whose weights, and by default settings, this one starts from")
    init_weights: str = flag("", "filled in for you: the checksum of those weights")
    plain_rows: bool = flag(False, "read an ARC folder as padded rows, without its identifiers")
    as_is: bool = flag(False, "take only plain 9 x 9 data for Sudoku, and any bytes for text")
    breakdown: bool = flag(True, "give exact match by rating and by loops too")
    answers: str = flag("", "a new .npy file, for the model's answer to each test row")
    multihost: bool = flag(False, "join the other hosts of a pod, which run the same command")

    TESTING = utm.Config.TESTING | {"stop_confidence", "test_noise", "fatigue", "breakdown"}
    FREE = utm.Config.FREE | TESTING | {"multihost", "plain_rows", "as_is", "answers"}
    PRESETS = PRESETS

    def __init__(self, **flags: Any) -> None:
        is_saved = flags.keys() >= {field.name for field in dataclasses.fields(utm.Config)}
        super().__init__(**completed(flags) if is_saved else flags)
        for name in flags.keys() - vars(self).keys():
            raise utm.Refusal(unknown(f"--{name}"))
        for field in dataclasses.fields(self):
            choices = field.metadata["choices"]
            is_choice = not choices or vars(self)[field.name] in choices
            require(is_choice, f"--{field.name} must be one of {choices}")
        fewer = self.forward_only_loops < self.max_ponder_steps
        require(fewer, "--forward_only_loops must be below the K loops")
        require(not self.causal or self.segments == 1, "--causal cannot carry --segments")
        require(self.segments > 1 or not self.hints, "--hints needs --segments above 1")
        require(not (self.hints and self.halting_head), "--hints cannot go with --halting_head")
        is_local = self.positions in ("houses", "neighbours")
        if self.kv_heads:
            if "kv_heads" not in flags:  # A preset's must suit any --num_heads.
                vars(self)["kv_heads"] = math.gcd(self.kv_heads, self.num_heads)
            require(self.num_heads % self.kv_heads == 0, "--kv_heads must divide --num_heads")
            plain = not is_local and not self.blind_memory
            require(plain, "--kv_heads needs full attention, without --blind_memory")
        if is_local:
            require(not self.memory_tokens, "memory has no place in a grid: give --memory_tokens 0")
            require(not self.causal, f"--causal cannot go with --positions {self.positions}")
        if self.positions == "neighbours" or self.candidates:
            require(self.hidden_size % 4 == 0, "--hidden_size must be a multiple of 4")
        elif self.positions == "houses":
            require(self.num_heads % 3 == 0, "--positions houses needs a multiple of 3 --num_heads")
        if not self.candidates and "triads" not in flags:  # A preset's go with its candidates.
            vars(self)["triads"] = False
        if self.candidates:
            needs = "--positions houses, --post_norm, --step_signal none and --segments above 1"
            has = self.positions == "houses" and self.post_norm and self.step_signal == "none"
            require(has and self.segments > 1, f"--candidates needs {needs}")
            others = "--tie_embeddings, --halting_head or --mlp convswiglu"
            plain = not (self.tie_embeddings or self.halting_head or self.mlp == "convswiglu")
            require(plain, f"--candidates cannot go with {others}")

    def is_variant(self) -> bool:
        return self.norm == "layer" or bool(extras_in_use(vars(self)).keys() - OF_THE_RUN)


def completed(saved: Record) -> Record:
    """A saved run's settings. A flag newer than the run has its default, and not its preset's."""
    return {field.name: field.default for field in dataclasses.fields(Settings)} | saved


def extras_in_use(flags: Record) -> Record:
    """Those of the flags that utm.py lacks, unless they are at their defaults."""
    extras = [name for name in flags if not hasattr(utm.Config, name)]
    return {name: flags[name] for name in extras if flags[name] != getattr(Settings, name, None)}


def changed_flags(config: utm.Config) -> Record:
    preset = vars(Settings(preset=config.preset))
    return {name: value for name, value in vars(config).items() if value != preset[name]}


def check_use(config: Settings, given: Collection[str]) -> None:
    """A flag does what it says, or is refused."""
    carries = config.segments > 1
    has_rope = config.positions in ("rope", "grid")
    has_heads = not config.candidates and config.positions != "neighbours"
    offsets_count = config.positions in SINUSOIDS or not config.position_offsets
    needs = {
        "epochs": (not config.steps, "--steps 0"),
        "lambda_warmup_steps": (config.ponder_lambda, "--ponder_lambda"),
        "router_init_bias": (not config.disable_act, "ACT: add --no-disable_act"),
        "ponder_lambda": (not config.disable_act, "ACT: add --no-disable_act"),
        "pool": (carries, "--segments above 1"),
        "state_noise": (carries, "--segments above 1"),
        "stop_confidence": (carries, "--segments above 1"),
        "halting_head": (carries or not config.halting_head, "--segments above 1"),
        "position_offsets": (offsets_count, f"--positions among {SINUSOIDS}"),
        "test_noise": (config.hints, "--hints"),
        "fatigue": (config.hints, "--hints"),
        "triads": (config.candidates or not config.triads, "--candidates"),
        "context": (config.causal, "--causal"),
        "blind_memory": (config.memory_tokens and has_rope, "memory tokens and RoPE"),
        "cell_embedding": (not config.candidates, "--no-candidates"),
        "qk_norm": (has_heads, "attention heads"),
        "num_heads": (has_heads, "attention heads"),
    }
    for name in needs.keys() & set(given):
        met, what = needs[name]
        require(met, f"--{name} does nothing without {what}")
    by_epochs = carries and not config.steps and {"steps", "segments"} & set(given)
    require(not by_epochs, "a carried puzzle stays for many steps, so give --steps, not --epochs")
    if {"forward_only_loops", "inject_input"} & set(given) and config.forward_only_loops:
        cause = "--forward_only_loops needs --inject_input, or the embeddings get no gradient"
        require(config.inject_input, cause)


def unknown(word: str) -> str:
    """Name the nearest of our flags or commands."""
    name = word.split("=")[0]
    flags = [f"--{field.name}" for field in dataclasses.fields(Settings)]
    if name in flags:
        return f"{name} is not a flag of this command"
    words = flags if name.startswith("-") else ["eval", "solve", "report"]
    nearest = [AUTHORS_FLAGS[name]] if name in AUTHORS_FLAGS else []
    nearest += difflib.get_close_matches(name, words, n=1)
    return f"there is no {name}" + (f": did you mean {nearest[0]}?" if nearest else ": see --help")
