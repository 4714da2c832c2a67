#!/usr/bin/env bash
# Runs one of the paper's experiments, a job at a time, and reports on it.
#
#   ./run_sweep.sh [memory|trap|ponder|depth|ablation|speed] [flags for every run]
#
# SEEDS="0 42" and MEMORY_TOKENS="0 16" narrow a sweep, and PYTHON names the interpreter.
# --run_dir is the folder that holds the runs. Started again, a sweep skips the finished runs and
# resumes the rest. A failed run does not stop the others, but makes the exit status 1.
set -uo pipefail

python=${PYTHON:-python}
here=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'exit 130' INT TERM

sweep=memory
if [[ $# -gt 0 && $1 != -* ]]; then
  sweep=$1
  shift
fi
flags=() finished=() failed=()
while [[ $# -gt 0 ]]; do
  case $1 in
    -h | --help) sed -n '2,8s/^# \{0,1\}//p' "$0" && exit ;;
    --run_dir) export UTM_RUNS=${2:?--run_dir needs a folder} && shift ;;
    --run_dir=*) export UTM_RUNS=${1#*=} ;;
    *) flags+=("$1") ;;
  esac
  shift
done

# One job. Its own flags come last, so that they win over the shared ones.
run() {
  local status=0
  echo "== $sweep: $*"
  "$python" -u "$here/utm.py" ${flags[@]+"${flags[@]}"} "$@" | tee -i "$scratch/output" || status=$?
  case $status in
    0) finished+=("$(sed -n 's/^Run: //p' "$scratch/output")") ;;
    130) exit 130 ;;
    *) failed+=("$*") ;;
  esac
  return $status
}

# grid "T VALUES" FLAGS...: one job for each T and seed.
grid() {
  local tokens seed
  for tokens in ${MEMORY_TOKENS:-$1}; do
    for seed in ${SEEDS:-0 42 123}; do
      run "${@:2}" --memory_tokens "$tokens" --seed "$seed"
    done
  done
}

# setting NAME: its value under the shared flags and their preset.
setting() {
  PYTHONPATH=$here "$python" -c 'import argparse, sys, utm
flags = utm.add_flags(argparse.ArgumentParser()).parse_args(sys.argv[2:])
print(getattr(utm.Config(**vars(flags)), sys.argv[1]))' "$1" ${flags[@]+"${flags[@]}"}
}

# timed LABEL FLAGS...: one job, and its row of the speed table.
timed() {
  local started=$SECONDS
  run "${@:2}" --run_dir "$scratch/$1" || return
  "$python" -c 'import json, sys
label, seconds, r = sys.argv[1], sys.argv[2], json.load(open(sys.argv[3]))
peak = r["peak_bytes"] and round(r["peak_bytes"] / 2**30, 1)
cells = r["step_ms"], r["puzzles"] / r["eval_seconds"], r["mean_loops"], r["compile_seconds"]
print("", label, *(f"{x:.1f}" for x in cells), peak or "", seconds, "", sep=" | ")
' "$1" $((SECONDS - started)) "$scratch/$1/result.json" >>"$scratch/table"
}

case $sweep in
  memory)
    grid "0 8 16 32 64"
    ;;
  trap)
    for bias in -3 0 1; do grid 16 --no-disable_act --router_init_bias "$bias"; done
    ;;
  ponder)
    for warmup in "${LAMBDA_WARMUP:-20000}" 0; do
      grid "8 16 32 64" --no-disable_act --ponder_lambda 0.001 --lambda_warmup_steps "$warmup"
    done
    ;;
  depth)
    loops=$(setting max_ponder_steps) || exit 1
    grid 16 --no-disable_act --norm derf
    grid 16 --no-disable_act --norm rms
    grid 16 --disable_act --norm derf
    grid 16 --disable_act --norm derf --max_ponder_steps 1 --layers "$loops"
    ;;
  ablation) # The fast preset, less one part at a time.
    flags=(--preset fast ${flags[@]+"${flags[@]}"})
    for change in "" "--memory_tokens 4" "--segments 1" "--pool 1" --no-inject_input \
      --no-post_norm "--positions rope" --no-augment "--optimizer adamw" "--state_noise 0.3" \
      "--layers 1 --max_ponder_steps $((2 * $(setting max_ponder_steps)))"; do
      read -ra words <<<"$change"
      for seed in ${SEEDS:-0}; do run ${words[@]+"${words[@]}"} --seed "$seed"; done
    done
    ;;
  speed) # A rate of 0 holds the router where its bias puts it. At -20 no token halts early.
    flags=(--data demo --steps 200 --lr 0 --router_init_bias -20 --eval_puzzles 0 ${flags[@]+"${flags[@]}"})
    batch=$(setting batch_size) || exit 1
    timed "all loops"
    timed "halts at 2" --router_init_bias 1
    timed "twice the loops" --max_ponder_steps $((2 * $(setting max_ponder_steps)))
    timed "T = 0" --memory_tokens 0
    timed "T = 64" --memory_tokens 64
    timed "Muon" --optimizer muon
    timed "a quarter of the batch" --batch_size $((batch / 4))
    timed "four times the batch" --batch_size $((batch * 4))
    if grep -q 'x cpu' "$scratch/output"; then
      JAX_NUM_CPU_DEVICES=4 timed "four simulated devices"
    fi
    echo "| case | step ms | test puzzles/s | loops | compile s | peak GiB | process s |"
    echo "|---|---|---|---|---|---|---|"
    sed 's/^ //; s/ $//' "$scratch/table"
    TIMEFORMAT='--help: %R s'
    time "$python" "$here/utm.py" --help >/dev/null
    finished=()
    ;;
  *)
    echo "run_sweep.sh: no sweep named '$sweep': try memory, trap, ponder, depth, ablation or speed" >&2
    exit 2
    ;;
esac

if [[ ${#finished[@]} -gt 0 ]]; then
  "$python" "$here/utm.py" report "${finished[@]}" --out "figures/$sweep" || failed+=(report)
fi
if [[ ${#failed[@]} -gt 0 ]]; then
  printf 'Failed: %s\n' "${failed[@]}" >&2
  exit 1
fi
