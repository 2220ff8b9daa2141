#!/usr/bin/env bash
# Compiles proto/ for the Python client. Run it after changing the API; lint checks that you did.
#
#   scripts/compile_api.sh [output]
set -euo pipefail
root=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
source "$root/scripts/environments.sh"

use_toolchain
protoc --proto_path="$root/proto" --include_imports \
  --descriptor_set_out="${1:-$root/client/python/src/ternd/api.binpb}" ternd/v1/service.proto
