#!/usr/bin/env bash
# Makes an environment if need be, then starts torchrun. docs/cluster.md covers several nodes and SLURM.
#   ./launch.sh                                                 train the quickstart on 2x2
#   ./launch.sh --nproc 4 train.py --config vit_base_2d.py      torchrun's options, then a script and its options
#   ./launch.sh test [pytest's options]                         run the tests
#   ./launch.sh test-torch 2.15.0 [pytest's options]            run the core tests on that release of torch
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# sbatch runs a copy of the script that it is given.
[[ -f $root/train.py ]] || root=${SLURM_SUBMIT_DIR:-$PWD}
venv=${VIT2D_VENV:-$root/.venv}

# Installs into the environment, once for each content of the files that list the dependencies.
install() {
  local stamp=$venv/installed$1 wanted
  wanted="$root $(cat "$root"/{pyproject.toml,requirements.txt} | cksum)"
  [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
  echo "Installing vit2d in $venv. The first time, this takes a few minutes." >&2
  [[ -x $venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$venv"
  "$venv/bin/python" -m pip install --quiet --requirement "$root/requirements.txt" --editable "$root$1"
  echo "$wanted" >"$stamp"
}

run_tests() {
  cd "$root"
  # The tests start many processes, which must not each compile the source where bytecode is not written.
  "$venv/bin/python" -m compileall -q configs engine models tests/support
  exec "$venv/bin/python" -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder "$@"
}

case ${1:-} in
  -h | --help)
    sed -n '2,6s/^# //p' "${BASH_SOURCE[0]}"
    exit
    ;;
  test)
    install "[test]"
    peer=$venv/peers/colossalai requirements=$root/tests/support/colossalai-requirements.txt
    if ! cmp -s "$requirements" "$peer/requirements.txt"; then
      "$venv/bin/python" -m pip install --quiet --no-deps --upgrade --target "$peer" --requirement "$requirements"
      cp "$requirements" "$peer/requirements.txt"
    fi
    run_tests "${@:2}"
    ;;
  test-torch)
    other=$venv/torch-${2:?name a release of torch, such as 2.15.0}
    install "[test]"
    # In a folder of its own, which hides the environment's torch, and is not held to vit2d's upper bound.
    if [[ ! -f $other/installed ]]; then
      "$venv/bin/python" -m pip install --quiet --no-warn-conflicts --upgrade --target "$other" "torch==$2" torchvision
      touch "$other/installed"
    fi
    export PYTHONPATH=$other
    run_tests -m core "${@:3}"
    ;;
esac

# An active environment that has vit2d is used as it is.
python=${PYTHON:-python3}
if ! "$python" -c 'import vit2d.engine' 2>/dev/null; then
  install ""
  python=$venv/bin/python
fi

# Whether SLURM would run this job again if asked: it is a batch job that nobody has cancelled.
may_requeue() {
  local job
  job=" $(scontrol --oneliner show job "$SLURM_JOB_ID") "
  [[ $job == *" BatchFlag=1 "* && $job == *" Requeue=1 "* ]] || return 1
  [[ $job == *" JobState=RUNNING "* || $job == *" Reason=TimeLimit "* ]]
}

# SLURM signals a job's steps, so make one, even on one node. It starts this script once on each node.
if [[ ${SLURM_JOB_NUM_NODES:-} && -z ${SLURM_STEP_NUM_NODES:-} ]]; then
  notes=$(mktemp -d)
  trap 'rm -rf "$notes"' EXIT
  export VIT2D_REQUEUE_FILE=$notes/stopped
  # That one task needs all of its node's GPUs and cores, and srun would give it what the job asked for each task.
  gpus=()
  if [[ ${SLURM_GPUS_PER_TASK:-} ]]; then
    if ((${SLURM_GPUS_PER_TASK##*:} * ${SLURM_NTASKS:-$SLURM_JOB_NUM_NODES} != SLURM_GPUS_ON_NODE * SLURM_JOB_NUM_NODES)); then
      echo "error: this job's nodes have unequal numbers of GPUs. Ask for them with --gpus-per-node." >&2
      exit 1
    fi
    gpus=(--gpus-per-node "$SLURM_GPUS_ON_NODE")
  fi
  unset SLURM_{GPUS,CPUS,TRES}_PER_TASK SRUN_CPUS_PER_TASK SLURM_NTASKS_PER_{GPU,TRES} SLURM_{GPU,TRES}_BIND
  srun --nodes "$SLURM_JOB_NUM_NODES" --ntasks "$SLURM_JOB_NUM_NODES" --ntasks-per-node 1 "${gpus[@]}" \
    --cpu-bind none --kill-on-bad-exit "$root/launch.sh" "$@" &
  step=$!
  # srun passes USR1 on to its tasks. On TERM it would kill them.
  trap 'signalled=1; kill -USR1 "$step" 2>/dev/null || true' TERM INT HUP USR1 USR2
  signalled=1
  while [[ $signalled ]]; do # a signal ends a wait early
    signalled= status=0
    wait "$step" || status=$?
  done
  if [[ -e $VIT2D_REQUEUE_FILE ]] && may_requeue; then
    echo "Requeuing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID"
  fi
  exit "$status"
fi
exec "$python" -m vit2d.engine.launch "$@"
