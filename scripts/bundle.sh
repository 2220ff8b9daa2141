#!/usr/bin/env bash
# Copies a finished build into a folder that runs from anywhere, and needs only glibc of its host.
# `./run bundle` builds, activates the toolchain, and calls this.
#
#   scripts/bundle.sh FOLDER
set -euo pipefail
root=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
out=$(realpath --canonicalize-missing "$1")

if [[ -e $out/bin/ternd && -e $out/run ]]; then
  rm -r "$out"
elif [[ -d $out && -n $(ls -A "$out") ]]; then
  echo "$out holds something other than a bundle; name a new or empty folder." >&2
  exit 1
fi
mkdir -p "$out/bin" "$out/lib"
cd "$root"

cp build/bin/* "$out/bin"
ldd build/bin/* | sed -n 's/^\t\([^ ]*\) => \(.*\) (0x.*/\1 \2/p' | sort -u |
  grep -vE '^lib(c|m|dl|rt|pthread|resolv|util)\.so' |
  while read -r name path; do cp --dereference "$path" "$out/lib/$name"; done
"$STRIP" --strip-unneeded "$out"/bin/* "$out"/lib/*
# shellcheck disable=SC2016 # The loader expands $ORIGIN.
patchelf --force-rpath --set-rpath '$ORIGIN/../lib' "$out"/bin/* "$out"/lib/*

find bench client/python examples tests -type f \
  \( -name '*.py' -o -name '*.binpb' -o -name py.typed -o -name pyproject.toml \) \
  -exec cp --parents --target-directory="$out" {} +
cp LICENSE pyproject.toml "$out"
[[ ! -d .activations_cache ]] || cp -r .activations_cache "$out"
cp scripts/bundle_run.sh "$out/run"
echo "Bundled into $out"
