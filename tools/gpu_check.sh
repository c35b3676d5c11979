#!/usr/bin/env bash
# Checks and benchmarks this machine's GPU with a finished build; `make check-gpu` builds and then runs this.
#
# usage: tools/gpu_check.sh [STAGE...]       stages: unit e2e split int8 sanitizer exact bench formats (default: all)
#
# BUILD is the build folder, and PYTHON has the packages of tests/requirements/gpu.txt. SHAPE (27B, gemma-31B or another
# of step_bench's) is the model of random weights that `exact` and `bench` use, and DEPTHS lists the depths that `bench`
# times. `exact` also runs a Gemma with shared KV, and a mixture of experts. `formats` takes the 27B unless SHAPE is a
# dense Qwen. E2E_JOBS files of end-to-end tests run side by side.
# shellcheck disable=SC2317 # stages are called by name
set -uo pipefail
cd "$(dirname "$0")/.." || exit

build=${BUILD:-build}
python=${PYTHON:-python3}
shape=${SHAPE:-27B}
depths=${DEPTHS:-0,32k,128k}
tests=$build/tests
pytest=("$python" -m pytest -q -n "${E2E_JOBS:-8}" --dist loadfile)
kernel_sets=(auto portable)

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
export HEARTH_TEST_DEVICE=cuda HEARTH_TEST_ARITHMETIC=f16 HEARTH_BINARY=$build/hearth

# Shows a command's output only if it fails. A test that skips itself has found no GPU, which is a failure here.
quietly() {
    if "$@" >"$folder/output" 2>&1; then
        echo "ok      ${HEARTH_TEST_KERNELS:+($HEARTH_TEST_KERNELS) }$*"
    else
        cat "$folder/output"
        echo "FAILED  ${HEARTH_TEST_KERNELS:+($HEARTH_TEST_KERNELS) }$*"
        return 1
    fi
}

with_each_kernel_set() {
    local kernels status=0
    for kernels in "${kernel_sets[@]}"; do
        HEARTH_TEST_KERNELS=$kernels quietly "$@" || status=1
    done
    return "$status"
}

program_of() {
    echo "$tests/$(basename "$1" .c)"
}

stage_unit() {
    local source status=0
    for source in tests/unit/backend_cuda/test_*.c; do
        quietly "$(program_of "$source")" || status=1
    done
    for source in tests/unit/model/test_*.c tests/unit/engine/test_engine.c; do
        with_each_kernel_set "$(program_of "$source")" || status=1
    done
    with_each_kernel_set "$tests/test_encoder_ops" long || status=1
    with_each_kernel_set "$tests/test_image_ops" long || status=1
    # The PTX is sm_80's, so this runs the branches for older cards on any card.
    quietly env CUDA_FORCE_PTX_JIT=1 "$tests/test_forward" || status=1
    return "$status"
}

stage_e2e() {
    with_each_kernel_set "${pytest[@]}" tests/e2e
}

# Half of the layers on the CPU, and then all the experts.
stage_split() {
    local words settings name status=0
    for words in HEARTH_TEST_DEVICE=cuda=1,cpu=1 "HEARTH_TEST_DEVICE=cuda=1,cpu=0 HEARTH_TEST_CPU_EXPERTS=1"; do
        read -ra settings <<<"$words"
        for name in test_forward test_drafting test_engine; do
            quietly env "${settings[@]}" "$tests/$name" || status=1
        done
        quietly env "${settings[@]}" "${pytest[@]}" tests/e2e/test_exactness.py tests/e2e/test_cache.py || status=1
    done
    return "$status"
}

stage_int8() {
    local name status=0
    for name in test_forward test_drafting test_engine; do
        quietly env HEARTH_TEST_ARITHMETIC=int8 "$tests/$name" || status=1
    done
    quietly env HEARTH_TEST_ARITHMETIC=int8 HEARTH_TEST_KERNELS=portable "${pytest[@]}" tests/e2e || status=1
    return "$status"
}

stage_sanitizer() {
    local kernels model status=0 sanitize=(compute-sanitizer --error-exitcode 1)
    quietly "${sanitize[@]}" "$tests/test_cuda_matmul" || status=1
    quietly "${sanitize[@]}" "$tests/test_cuda_attention" 700 || status=1
    quietly "${sanitize[@]}" "$tests/test_cuda_experts" || status=1
    for kernels in "${kernel_sets[@]}"; do
        for model in tests/models/kindling/kindling-Q4_K_M.gguf small-gemma small-gemma-shared small-moe; do
            quietly "${sanitize[@]}" "$tests/step_bench" "$model" device=cuda "kernels=$kernels" chunk=256 exact:600 ||
                status=1
        done
    done
    return "$status"
}

stage_exact() {
    local kernels
    for kernels in "${kernel_sets[@]}"; do
        "$tests/step_bench" "$shape" device=cuda "kernels=$kernels" exact:32768 || return
        "$tests/step_bench" gemma-E2B device=cuda "kernels=$kernels" exact:32768 || return
        "$tests/step_bench" small-moe device=cuda "kernels=$kernels" exact:32768 || return
        "$tests/step_bench" nemotron-9B device=cuda "kernels=$kernels" exact:4096 || return
        "$tests/step_bench" Flash-Next type=Q2_0 layers=4 device=cuda "kernels=$kernels" exact:4096 || return
    done
}

stage_bench() {
    local rows
    IFS=, read -ra rows <<<"$depths"
    "$python" tools/synth_gguf.py "$shape" "$folder/model.gguf" || return
    "$python" tools/bench_table.py "$folder/model.gguf" "${rows[@]}" 0x8 --prompt 8k \
        --binary "$build/hearth" --device cuda
}

stage_formats() {
    local dense=$shape
    [[ $shape =~ ^[0-9.]+B$ ]] || dense=27B
    "$python" tools/bench_formats.py "$dense" --prompt 8k --binary "$build/hearth" --device cuda
}

stages=("$@")
[[ $# -gt 0 ]] || stages=(unit e2e split int8 sanitizer exact bench formats)
summary=()
failed=0
for stage in "${stages[@]}"; do
    declare -F "stage_$stage" >/dev/null || { echo "There is no stage \"$stage\"." >&2; exit 2; }
done
for stage in "${stages[@]}"; do
    echo "=== $stage"
    start=$SECONDS result=ok
    "stage_$stage" || { result=FAILED failed=1; }
    summary+=("$(printf '%-10s %5d s  %s' "$stage" $((SECONDS - start)) "$result")")
done
printf '%s\n' '' "${summary[@]}"
exit $failed
