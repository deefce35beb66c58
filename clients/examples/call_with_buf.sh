#!/usr/bin/env bash
# Records a sample without Python: buf curl learns the API by reflection, and speaks JSON. Needs jq.
set -euo pipefail
bus=${SENSORLOOP_ADDRESS:-localhost:50051}

# call HOST:PORT SERVICE/METHOD REQUEST
call() {
    buf curl --protocol grpc --http2-prior-knowledge --data "$3" \
        --header "authorization: Bearer ${SENSORLOOP_TOKEN:-}" "http://$1/sensorloop.v1.$2"
}

port=$(call "$bus" BusService/ListServices '{}' | jq '.services[] | select(.name == "recorder").port')
recorder=${bus%:*}:$port

call "$recorder" JobService/CreateJob \
    '{"job": {"name": "from-buf", "record": {"channels": ["greeting"]}}}' >/dev/null

# Bytes are base64 in JSON.
call "$bus" BusService/Publish '{
    "open": [{"stream": 1, "channel": {"name": "greeting", "encoding": "raw"}}],
    "batches": [{"stream": 1, "time_ns": [1000], "payload": "'"$(printf hello | base64)"'"}]
}' >/dev/null

call "$recorder" JobService/StopJob '{"name": "from-buf"}' | jq '.status.outputs'
