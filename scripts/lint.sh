#!/usr/bin/env bash
# Checks the given files, or all that Git does not ignore. Every tool runs, even after one fails.
# `./run lint` installs the tools, builds, and calls this.
set -uo pipefail
root=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")

named=()
for path in "$@"; do
  named+=("$(realpath --canonicalize-existing "$path")") || exit
done
cd "$root" || exit
mapfile -d '' files < <(git ls-files -z --cached --others --exclude-standard -- "${named[@]}")
failed=()

# check PATTERN COMMAND...: runs COMMAND with the files that match PATTERN, if any do.
check() {
  local pattern=$1 file matches=()
  shift
  for file in "${files[@]}"; do
    [[ $file =~ $pattern && -f $file ]] && matches+=("$file")
  done
  ((${#matches[@]} == 0)) || "$@" "${matches[@]}" || failed+=("$*")
}

# These take the whole project, whichever of its files changed.
types() { mypy; }
api() { buf lint proto; }
compiled_api() {
  scripts/compile_api.sh build/api.binpb && cmp build/api.binpb client/python/src/ternd/api.binpb &&
    return
  echo "The Python client is behind proto/. Run scripts/compile_api.sh." >&2
  return 1
}

check '\.(cc|h|cu|cuh)$' clang-format --dry-run --Werror
check '\.proto$' api
check '\.(proto|binpb)$' compiled_api
check '\.sh$|(^|/)run$' shellcheck --external-sources --source-path=SCRIPTDIR
check '\.py$' ruff format --check --quiet
check '\.py$' ruff check --quiet
check '\.py$' types
check '\.(cc|h)$' python scripts/tidy.py

if ((${#failed[@]} > 0)); then
  printf 'Failed: %s\n' "${failed[@]}" >&2
  exit 1
fi
echo "Lint passed."
