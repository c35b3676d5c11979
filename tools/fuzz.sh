#!/usr/bin/env bash
# usage: fuzz.sh BUILD SECONDS tests/unit/FOLDER/fuzz_NAME.c
# Runs one fuzzer from its seeds. New inputs, its log and any input that fails are left in BUILD/corpus.
# FUZZ_SEED makes the search repeatable.
set -euo pipefail

build=$1 seconds=$2 source=$3
fuzzer=$(basename "$source" .c)
corpus=$build/corpus/$fuzzer
seeds=$(dirname "$source")/seeds/${fuzzer#fuzz_}
mkdir -p "$corpus"

if "$build/tests/$fuzzer" -max_total_time="$seconds" -seed="${FUZZ_SEED:-0}" -timeout=30 \
    -artifact_prefix="$corpus-" "$corpus" "$seeds" >"$corpus.log" 2>&1; then
    echo "$fuzzer: $(grep '^Done' "$corpus.log")"
else
    tail -n 80 "$corpus.log"
    echo "$fuzzer failed"
    exit 1
fi
