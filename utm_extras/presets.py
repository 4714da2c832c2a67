"""The presets of other models. docs/ says where each departs from its source."""

from utm import Record

CARRIED: Record = {  # What the recipes that carry a puzzle's state have in common
    "augment": True,
    "disable_act": True,
    "norm": "rms",
    "post_norm": True,
    "inject_input": True,
    "step_signal": "none",
    "optimizer": "muon",
    "memory_tokens": 0,
    "segments": 16,
    "steps": 50_000,
    "eval_interval": 5000,
}

DEMO: Record = {  # Easy 9 x 9 Sudoku, offline
    "data": "demo",
    "positions": "grid",
    "hidden_size": 64,
    "num_heads": 2,
    "mlp_ratio": 2,
    "memory_tokens": 4,
    "max_ponder_steps": 3,
    "segments": 4,
    "pool": 32,
    "test_loops": 96,
    "lr": 1e-2,
    "warmup_steps": 100,
    "ema_decay": 0.95,
    "batch_size": 16,
    "steps": 1500,
    "eval_interval": 500,
}

LAPTOP: Record = {  # Sudoku-Extreme on two CPU cores
    "candidates": True,
    "positions": "houses",
    "hints": True,
    "test_noise": 0.75,
    "hidden_size": 32,
    "num_heads": 2,  # Candidates have none, but this keeps their width a multiple of 4.
    "layers": 2,
    "mlp_ratio": 1,
    "max_ponder_steps": 8,
    "forward_only_loops": 4,
    "pool": 64,
    "test_loops": 2048,
    "lr": 6e-3,
    "weight_decay": 0.05,
    "warmup_steps": 50,
    "batch_size": 4,
    "steps": 20_000,
    "eval_puzzles": 32,
    "test_puzzles": 512,
}

FAST: Record = {  # The same recipe, for an accelerator
    "hidden_size": 64,
    "batch_size": 256,
    "pool": 4,
    "lr": 4e-3,
    "eval_puzzles": 512,
    "test_puzzles": 10_000,
}

URM: Record = {  # Universal Reasoning Model (Gao et al., arXiv 2512.14693)
    "layers": 4,
    "mlp": "convswiglu",
    "max_ponder_steps": 12,
    "forward_only_loops": 6,
    "lr": 1e-4,
    "batch_size": 128,
}

UT: Record = {  # Universal Transformer (Dehghani et al., arXiv 1807.03819)
    "memory_tokens": 0,
    "norm": "layer",
    "post_norm": True,
    "mlp": "relu",
    "mlp_ratio": 4,
    "positions": "sinusoid",
    "step_signal": "sinusoid",
}

LM: Record = {  # The looped language model of openai/parameter-golf, pull request 1206
    "causal": True,
    "hidden_size": 1024,
    "num_heads": 16,
    "memory_tokens": 0,
    "max_ponder_steps": 24,
    "disable_act": True,
    "norm": "rms",
    "mlp": "leaky_relu2",
    "mlp_ratio": 3,
    "batch_size": 16,
}

PRESETS = {
    "demo": CARRIED | DEMO,
    "laptop": CARRIED | LAPTOP,
    "fast": CARRIED | LAPTOP | FAST,
    "urm": CARRIED | URM,
    "ut": UT,
    "lm": LM,
}
