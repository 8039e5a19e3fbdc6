#!/usr/bin/env bash
# Everything that needs a GPU, most important first, inside a time limit. See docs/performance.md.
# The limit never cuts the headline pair, which is our step and the compiled SDPA model's.
#
# Each stage is a process of its own, so a crash or a hang costs that stage alone. The checkout need not be installed,
# and nothing is downloaded. Without a GPU the same stages run on a tiny model, as a rehearsal.
set -u

usage="usage: [PYTHON=python] bench/gpu_report.sh DIR [SECONDS]   (SECONDS is at least 30; the default is 530)"
die() { echo "error: $1" >&2; exit 2; }
[[ ${1-} == -h || ${1-} == --help ]] && { echo "$usage"; exit 0; }
[[ $# -ge 1 && $# -le 2 && $1 != -* && ${2-530} =~ ^[1-9][0-9]*$ && ${2-530} -ge 30 ]] || die "$usage"
budget=${2-530}
deadline=$((budget - 25))  # the rest is for stopping a stage and writing the report

python=$(command -v "${PYTHON:-python3}") || die "there is no ${PYTHON:-python3}; set PYTHON to one that has torch"
[[ $python == /* ]] || python=$PWD/$python
mkdir -p -- "$1" 2>/dev/null && [[ -w $1 ]] || die "the report cannot be written to $1"
out=$(CDPATH='' cd -- "$1" && pwd)
[[ -z $(ls -A "$out") ]] || die "$1 is not empty; name a new folder, so that two runs are not mixed"
CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." || exit 2

export PYTHONPATH=$PWD:$PWD/kernels${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
unset TRITON_INTERPRET
pytest=("$python" -m pytest -q -rfE --tb=short --color=no -p no:cacheprovider)
failures='[0-9] (failed|error)|^[.sxX]*[FE][.sxXFE]*$'  # in pytest's summary, or in its row of dots
log=$out/log.txt

facts=$("$python" -m bench.workload 2>>"$log") || die "$python cannot import torch and gpt1; see $log, or set PYTHON"
read -r batch gpu <<<"$facts"
if [[ $gpu != CPU ]]; then
    title="Report from $gpu" tiny=()
    nvidia-smi >>"$log" 2>&1
else
    title="A rehearsal without a GPU: the kernels are interpreted, and the timings mean nothing" tiny=(--tiny) batch=64
fi
echo "$title"
parts=$out/.parts  # gone once the report is written; after a kill, `python -m bench.report` can still join them
mkdir "$parts"
kernel_cache=$(mktemp -d)
count=1000  # names sort in the order that the stages began

# The moment when a stage must end. Its share is in seconds of the default budget, and grows with a larger one.
allow() {
    ends=$((SECONDS + ($1 * budget + 529) / 530))
    ((ends <= deadline)) || ends=$deadline
}

# Whatever the budget, the next stage has this many seconds.
at_least() {
    ((ends >= SECONDS + $1)) || ends=$((SECONDS + $1))
}

# Run a command until $ends, and leave its output in the log and its row of the table in $parts.
run() {
    local name=$1 part=$parts/$count began=$SECONDS result="not run: out of time" summary='' status
    shift
    if ((ends - began >= 2)); then
        timeout --signal=INT --kill-after=10 $((ends - began)) "$@" >"$part.log" 2>&1 </dev/null &
        trap 'kill -INT $! 2>/dev/null; wait; exit' TERM  # timeout leaves our process group, and so misses its signals
        wait $! 2>/dev/null
        status=$?
        case $status in
            0) result=ok ;;
            5) result="no test ran" ;;
            124) result="stopped: out of time" ;;
            *) result="FAILED: exit status $status" ;;
        esac
        ((status == 137 && SECONDS >= ends)) && result="stopped: out of time"
        summary=$(grep . "$part.log" | tail -n 1 | tr -d '|' | cut -c 1-120)
        [[ $result == stopped* && $summary =~ $failures ]] && result="FAILED, then $result"
        { printf '\n===== %s: %s\n' "$name" "$*"; cat "$part.log"; } >>"$log"
        [[ $name == "gpt1 check" ]] && cp "$part.log" "$parts/check"
    fi
    echo "| $name | $result | $((SECONDS - began)) | $summary |" | tee "$part.row"
}

start() {
    count=$((count + 1))
    run "$@" &
}

# timed NAME FILE SELECTION [BATCHES [DROPOUTS]], until $ends
timed() {
    start "$1" "${pytest[@]}" "bench/$2" --benchmark-only -k "$3" --batches "${4-$batch}" --dropouts "${5-0.1}" \
        --report "$parts/$((count + 1))" "${tiny[@]}"
    wait
}

# bench SHARE, then as `timed`
bench() {
    allow "$1"
    timed "${@:2}"
}

# Every kernel test, and every `gpu` test elsewhere. Their time goes on compiling, so they run side by side. They get a
# cache of their own: what they tune, on tiny shapes and a shared GPU, must not be chosen for training.
tests() {
    local file cores
    cores=$(env -u OMP_NUM_THREADS nproc)
    local at_once=$((cores < 16 ? cores : 16)) apart=(env OMP_NUM_THREADS=1 TRITON_CACHE_DIR="$kernel_cache")
    allow "$1"
    start "The other gpu tests" "${apart[@]}" "${pytest[@]}" tests -m gpu --ignore-glob='tests/kernels/test_*.py' \
        --continue-on-collection-errors
    for file in tests/kernels/test_*.py; do
        while (($(jobs -rp | wc -l) >= at_once)); do wait -n; done
        start "$file" "${apart[@]}" "${pytest[@]}" "$file" -m "gpu or not exhaustive"
    done
    wait
}

finish() {
    trap - INT TERM HUP
    local runs=("$parts"/*/) joined=false
    "$python" -m bench.report "$parts/joined" "${runs[@]}" >>"$log" 2>&1 && joined=true
    {
        printf '# %s\n\nCommit: %s\n\n' "$title" "$(git describe --always --dirty 2>/dev/null || echo unknown)"
        printf '| stage | result | seconds | last line in log.txt |\n| --- | --- | ---: | --- |\n'
        cat "$parts"/*.row 2>/dev/null
        echo
        [[ -f $parts/check ]] && printf '```\n%s\n```\n\n' "$(cat "$parts/check")"
        if $joined; then cat "$parts/joined/report.md"; else echo "There are no benchmark tables: see log.txt."; fi
    } >"$out/report.md"
    $joined && find "$parts/joined" -type f ! -name report.md -exec mv {} "$out" \;
    local status=${1-0}
    if ! $joined || grep -q '^|[^|]*| FAILED' "$parts"/*.row; then status=${1-1}; fi
    if $joined || [[ ! -d ${runs[0]} ]]; then rm -rf "$parts"; fi
    rm -rf "$kernel_cache"
    echo
    cat "$out/report.md"
    echo "The report is in $out"
    exit "$status"
}

interrupt() {
    jobs -rp | xargs -r kill -TERM 2>/dev/null
    wait
    finish 130
}
trap interrupt INT TERM HUP

allow 200
at_least 200
timed "Step: ours" test_step.py "fused"
allow 530
at_least 300
timed "Step: SDPA model, compiled" test_step.py "sdpa_compiled"
allow 60
start "gpt1 check" "$python" -m gpt1 check
wait
tests 180
bench 100 "BERT" test_bert.py "not compiled"
bench 60 "Step: eager baselines" test_step.py "sdpa_eager or transformers_eager"
bench 200 "BERT, compiled" test_bert.py "compiled"
bench 70 "Fine-tuning" test_finetune.py "not compiled"
bench 60 "Generation" test_generate.py "test_generate and not fuse"
bench 30 "Optimizer" test_optimizer.py "test_optimizer"
bench 100 "Ops, forward and backward" test_ops.py "both"
((batch > 8)) && bench 40 "Step: batch 8" test_step.py "fused or sdpa_eager" 8
bench 50 "Step: no dropout" test_step.py "fused or sdpa_eager" "$batch" 0
bench 50 "Step: fuse() and fused=False" test_step.py "drop_in or reference"
bench 90 "GPT-2, whole and with LoRA" test_gpt2.py "not compiled"
bench 30 "Generation: fuse()" test_generate.py "fuse"
bench 200 "Fine-tuning: transformers, compiled" test_finetune.py "compiled"
bench 200 "GPT-2, compiled" test_gpt2.py "compiled"
((batch > 8)) && bench 130 "Step: batch 8, compiled" test_step.py "sdpa_compiled" 8
bench 130 "Step: no dropout, compiled" test_step.py "sdpa_compiled" "$batch" 0
bench 150 "Step: transformers, compiled" test_step.py "transformers_compiled"
bench 60 "Ops, forward" test_ops.py "forward"
bench 80 "Ops, no dropout" test_ops.py "both and (attention or layer_norm or embedding)" "$batch" 0
((batch > 32)) && bench 280 "Step: batches 32 and 16" test_step.py "fused or sdpa" 32,16
finish
