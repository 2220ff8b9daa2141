#!/usr/bin/env bash
# Checks a server with the tools that operators use: grpcurl and promtool, which must be on PATH.
#
#   .ci/check_service.sh PATH_OF_TERND
set -euo pipefail

exec {log}< <(exec "$1" --listen=127.0.0.1:0 --metrics_listen=127.0.0.1:0 2>&1)
server=$!
trap 'kill $server' EXIT
read -r address metrics < <(sed -nE '/ternd ready/{s/.*grpc=(\S+) metrics=(\S+).*/\1 \2/p;q}' <&$log)

call() { grpcurl -plaintext "$@"; }
scrape() { curl --fail --silent --show-error "http://$metrics/metrics"; }

call "$address" list | grep -x ternd.v1.TerndService
call "$address" grpc.health.v1.Health/Check | grep '"SERVING"'
call "$address" ternd.v1.TerndService/GetServerInfo | grep '"version"'
# With one key, attention returns its value: here the F32 numbers 1 and 2.
tensor='{"dtype": "DATA_TYPE_F32", "shape": [1, 1, 1, 2], "data": "AACAPwAAAEA="}'
call -d "{\"q\": $tensor, \"k\": $tensor, \"v\": $tensor}" "$address" \
  ternd.v1.TerndService/Attention | grep -F '"AACAPwAAAEA="'

scrape | grep '^ternd_.*Attention' >/dev/null
scrape | promtool check metrics

trap - EXIT
kill -TERM $server
wait $server
echo "The service answers grpcurl, satisfies promtool and exits cleanly."
