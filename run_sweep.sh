#!/usr/bin/env bash
# Runs one of the paper's experiments, and reports on it.
#
#   ./run_sweep.sh [findings|controls|memory|trap|ponder|depth|ablation|speed] [flags for every run]
#
# SEEDS="0 42" and MEMORY_TOKENS="0 16" narrow a sweep, and PYTHON names the interpreter.
# --run_dir is the folder that holds the runs. Started again, a sweep skips the finished runs and
# resumes the rest. A failed run does not stop the others, but makes the exit status 1.
set -uo pipefail

python=${PYTHON:-python}
here=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
touch "$scratch/finished" "$scratch/failed"
trap 'rm -rf "$scratch"' EXIT

# Pass a signal on to the running jobs, which save their step, and wait for them.
stop() {
  trap '' INT TERM HUP
  # shellcheck disable=SC2046 # One word for each job
  kill $(jobs -p) 2>/dev/null
  wait
  exit 130
}
trap stop INT TERM HUP

sweep=memory
if [[ $# -gt 0 && $1 != -* ]]; then
  sweep=$1
  shift
fi
flags=() report_flags=()
while [[ $# -gt 0 ]]; do
  case $1 in
    -h | --help) sed -n '2,8s/^# \{0,1\}//p' "$0" && exit ;;
    --run_dir) export UTM_RUNS=${2:?--run_dir needs a folder} && shift ;;
    --run_dir=*) export UTM_RUNS=${1#*=} ;;
    *) flags+=("$1") ;;
  esac
  shift
done

# One job. Its own flags come last, so that they win over the shared ones. It runs in the
# background because only `wait` can be interrupted by a signal.
lane=0 lanes=1 count=0
run() {
  ((count++ % lanes == lane)) || return 0
  local status=0 output=$scratch/output-$lane
  echo "== $sweep: $*"
  mkfifo "$output.pipe"
  (trap '' INT TERM HUP && exec tee "$output") <"$output.pipe" &
  "$python" -u "$here/utm.py" ${flags[@]+"${flags[@]}"} "$@" >"$output.pipe" &
  wait $! || status=$?
  wait
  rm "$output.pipe"
  case $status in
    0) sed -n 's/^Run: //p' "$output" >>"$scratch/finished" ;;
    130) exit 130 ;;
    *) echo "Failed: $*" >>"$scratch/failed" ;;
  esac
  return $status
}

# side_by_side FUNCTION: share its jobs between JOBS processes on the CPU, each with one thread.
side_by_side() {
  export JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=1
  export JAX_COMPILATION_CACHE_DIR=${JAX_COMPILATION_CACHE_DIR:-$scratch/programs} # Seeds share them.
  lanes=${JOBS:-2}
  for ((lane = 0; lane < lanes; lane++)); do
    (trap stop TERM HUP && NPROC=1 "$1") &
  done
  wait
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
  PYTHONPATH=$here "$python" -c 'import argparse, sys
from utm_extras import Config
from utm_extras.commands.parsing import parse
flags = parse(argparse.ArgumentParser(), sys.argv[2:], vars(Config()))
print(getattr(Config(**flags), sys.argv[1]))' "$1" ${flags[@]+"${flags[@]}"}
}

memory_or_position() {
  grid "$memory 0"
  grid 0 --cell_embedding
}

controls() {
  memory_or_position
  grid "$memory" --blind_memory
}

findings() {
  memory_or_position
  for bias in 0 1 3; do grid "$memory" --router_init_bias "$bias"; done
  grid "$memory" --ponder_lambda 0.005 --lambda_warmup_steps "$steps"
  grid "$memory" --ponder_lambda 0.005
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
  findings | controls) # On the mini preset. They set T themselves, so only SEEDS narrows them.
    unset MEMORY_TOKENS
    SEEDS=${SEEDS:-0 42 123 20 21}
    flags=(--preset mini ${flags[@]+"${flags[@]}"})
    memory=$(setting memory_tokens) && steps=$(setting steps) || exit 1
    if [[ $sweep == findings ]]; then
      report_flags=(--findings)
      side_by_side findings
    else
      side_by_side controls
    fi
    ;;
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
    for change in "" --no-triads --no-hints "--pool 1" --no-augment "--optimizer adamw" \
      "--no-candidates --hidden_size 72 --num_heads 3"; do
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
    if grep -q 'x cpu' "$scratch/output-0"; then
      JAX_NUM_CPU_DEVICES=4 timed "four simulated devices"
    fi
    echo "| case | step ms | test puzzles/s | loops | compile s | peak GiB | process s |"
    echo "|---|---|---|---|---|---|---|"
    sed 's/^ //; s/ $//' "$scratch/table"
    TIMEFORMAT='--help: %R s'
    time "$python" "$here/utm.py" --help >/dev/null
    : >"$scratch/finished"
    ;;
  *)
    echo "run_sweep.sh: no sweep named '$sweep': see ./run_sweep.sh --help" >&2
    exit 2
    ;;
esac

# On a pod only the first host has printed any runs, so it reports alone.
finished=()
while IFS= read -r folder; do finished+=("$folder"); done <"$scratch/finished"
if [[ ${#finished[@]} -gt 0 ]]; then
  "$python" "$here/utm.py" report "${finished[@]}" --out "figures/$sweep" \
    ${report_flags[@]+"${report_flags[@]}"} || echo "Failed: report" >>"$scratch/failed"
fi
cat "$scratch/failed" >&2
[[ ! -s $scratch/failed ]]
