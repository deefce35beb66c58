# docker compose -f compose.yaml -f deploy/compose.no-gpu.yaml up
services:
  encoder:
    deploy: !reset {}
  preprocess:
    deploy: !reset {}
