"""The flags that are not the paper's, and what may go with what."""

import dataclasses
import difflib
import math
from collections.abc import Collection
from typing import Any

import utm
from utm import Config as PaperConfig
from utm import Record, flag, require
from utm import check_use as check_paper_use
from utm import shrink as shrink_paper

MAX_LENGTH = 2048  # Tokens in a sequence
SINUSOIDS = ("sinusoid", "both_ends")  # The --positions that are added to the state
TESTING = ["stop_confidence", "test_noise"]
HEADINGS = {"post_norm": "other models", "segments": "carried state", "init_from": "more"}
AUTHORS_FLAGS = {  # Those of utm-jax whose names are nothing like ours
    "--checkpoint_dir": "--run_dir",
    "--run_name": "--run_dir",
    "--resume": "--run_dir",
    "--use_rmsnorm": "--norm rms",
    "--eval_steps": "--eval_puzzles",
    "--test_data_paths": "--data",
}


@dataclasses.dataclass(frozen=True, init=False)
class Config(PaperConfig):
    """The paper's settings and the extras'. At their defaults, these change nothing."""

    data: str = flag(PaperConfig.data, "a Hub data set, a folder, a file, mini or demo")
    run_dir: str = flag("", "a folder or gs:// path; by default named from the flags, in runs/")
    norm: str = flag("derf", "the block's normalisation", "rms", "layer")
    # Other models
    post_norm: bool = flag(False, "normalise after each residual sum, not before each branch")
    inject_input: bool = flag(False, "add the embedded input before every loop")
    positions: str = flag("rope", "how tokens find each other", "grid", "houses", *SINUSOIDS)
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
    hints: bool = flag(False, "in training, show blanks their answers under fading noise")
    test_noise: float = flag(1.0, "std of the noise that takes the place of hints at test time")
    halting_head: bool = flag(False, "learn whether a whole answer is right, and stop by that")
    stop_confidence: float = flag(0.9, "a carried puzzle stops once the model is this sure")
    # Carrying on, and pods
    init_from: str = flag("", "a run whose weights, and by default settings, this one starts from")
    plain_rows: bool = flag(False, "read an ARC folder as padded rows, without its identifiers")
    multihost: bool = flag(False, "join the other hosts of a pod, which run the same command")

    def __init__(self, **flags: Any) -> None:
        super().__init__(**flags)
        fewer = self.forward_only_loops < self.max_ponder_steps
        require(fewer, "--forward_only_loops must be below the K loops")
        require(not self.causal or self.segments == 1, "--causal cannot carry --segments")
        require(self.segments > 1 or not self.hints, "--hints needs --segments above 1")
        require(not (self.hints and self.halting_head), "--hints cannot go with --halting_head")
        if self.kv_heads:
            if "kv_heads" not in flags:  # A preset's must suit any --num_heads.
                vars(self)["kv_heads"] = math.gcd(self.kv_heads, self.num_heads)
            require(self.num_heads % self.kv_heads == 0, "--kv_heads must divide --num_heads")
            plain = self.positions != "houses" and not self.blind_memory
            require(plain, "--kv_heads cannot go with --positions houses or --blind_memory")
        if self.positions == "houses":
            require(not self.memory_tokens, "memory is in no house: give --memory_tokens 0")
            thirds = self.candidates or self.num_heads % 3 == 0
            require(thirds, "--positions houses needs --num_heads to be a multiple of 3")
        if self.candidates:
            needs = "--positions houses, --post_norm, --step_signal none and --segments above 1"
            has = self.positions == "houses" and self.post_norm and self.step_signal == "none"
            require(has and self.segments > 1, f"--candidates needs {needs}")
            plain = not self.tie_embeddings and not self.halting_head
            require(plain, "--candidates cannot go with --tie_embeddings or --halting_head")

    def extras(self) -> Record:
        """The flags of the extras that are in use."""
        fields = [f for f in dataclasses.fields(self) if not hasattr(PaperConfig, f.name)]
        return {f.name: vars(self)[f.name] for f in fields if vars(self)[f.name] != f.default}

    def is_variant(self) -> bool:
        of_the_model = self.extras().keys() - {"init_from", "plain_rows", "multihost"}
        return self.norm == "layer" or bool(of_the_model)

    def to_save(self) -> Record:
        """Leave out the flags that are not in use, so that utm.py alone opens the paper's runs."""
        papers = {name: value for name, value in vars(self).items() if hasattr(PaperConfig, name)}
        return papers | self.extras()


def check_use(config: Config, given: Collection[str]) -> None:
    """A flag does what it says, or is refused."""
    check_paper_use(config, given)
    carries = config.segments > 1
    has_rope = config.positions in ("rope", "grid")
    offsets_count = config.positions in SINUSOIDS or not config.position_offsets
    needs = {
        "pool": (carries, "--segments above 1"),
        "state_noise": (carries, "--segments above 1"),
        "stop_confidence": (carries, "--segments above 1"),
        "halting_head": (carries or not config.halting_head, "--segments above 1"),
        "position_offsets": (offsets_count, "--positions sinusoid or both_ends"),
        "qk_norm": (not config.candidates, "--no-candidates"),
        "test_noise": (config.hints, "--hints"),
        "context": (config.causal, "--causal"),
        "blind_memory": (config.memory_tokens and has_rope, "memory tokens and RoPE"),
        "cell_embedding": (not config.candidates, "--no-candidates"),
        "num_heads": (not config.candidates, "--no-candidates"),
    }
    for name in needs.keys() & set(given):
        met, what = needs[name]
        require(met, f"--{name} does nothing without {what}")
    by_epochs = carries and not config.steps and {"steps", "segments"} & set(given)
    require(not by_epochs, "a carried puzzle stays for many steps, so give --steps, not --epochs")


def shrink(config: Config) -> utm.Config:
    """The toy must not depend on the test-time settings, which may change."""
    toy: Record = {name: getattr(Config, name) for name in TESTING}
    toy |= {"forward_only_loops": min(config.forward_only_loops, 1), "pool": 1}
    return shrink_paper(dataclasses.replace(config, **toy))


def unknown(word: str) -> str:
    """Name the nearest of our flags, or the presets."""
    if word.startswith("--preset "):
        return f"there is no {word}: try {', '.join(utm.PRESETS)}"
    name = word.split("=")[0]
    flags = [f"--{field.name}" for field in dataclasses.fields(Config)]
    if name in flags:
        return f"{name} is not a flag of this command"
    words = flags if name.startswith("-") else list(utm.COMMANDS)
    nearest = [AUTHORS_FLAGS[name]] if name in AUTHORS_FLAGS else []
    nearest += difflib.get_close_matches(name, words, n=1)
    return f"there is no {name}" + (f": did you mean {nearest[0]}?" if nearest else ": see --help")
