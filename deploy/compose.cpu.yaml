# Coppice on a CPU, with a container for each service. compose.yaml adds a GPU to these.
#
#   docker compose -f compose.cpu.yaml up -d
#
# Settings come from the shell, or from .env in this folder; see docs/reference/deploy.md.
name: coppice

include:
  - compose.monitoring.yaml

x-options: &options
  COPPICE_MODEL: ${COPPICE_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
  COPPICE_BACKEND: cpu
  COPPICE_RUN_DIR: /run/coppice
  HF_HUB_CACHE: /models
  # Passed on where they are set.
  COPPICE_REVISION:
  COPPICE_CORS_ORIGINS:
  COPPICE_ALLOWED_HOSTS:
  COPPICE_REQUEST_DEFAULTS:
  COPPICE_THREADS:
  COPPICE_MEMORY:
  COPPICE_QUANT:
  COPPICE_ACTIVATIONS:
  COPPICE_KV_DTYPE:
  COPPICE_CONTEXT:
  COPPICE_MAX_IMAGE_TOKENS:
  COPPICE_MMPROJ:
  COPPICE_SPECULATION:
  COPPICE_DRAFT_TREE:
  COPPICE_PREFIX_CACHE:
  COPPICE_DISK_CACHE:
  COPPICE_DISK_CACHE_SIZE:
  COPPICE_WEIGHT_CACHE:
  COPPICE_WEIGHT_CACHE_SIZE:
  COPPICE_REASONING:
  COPPICE_CHAT_TEMPLATE:
  COPPICE_PREFILL_WORKERS:
  COPPICE_DECODE_WORKERS:
  COPPICE_PREFILL_CHUNK:
  COPPICE_MAX_BATCH:
  COPPICE_DRAIN_TIMEOUT:
  COPPICE_HANG_TIMEOUT:
  COPPICE_IDLE_UNLOAD:
  COPPICE_CPU_KERNELS:
  COPPICE_CUDA_LIBRARY:
  COPPICE_CUDA_GRAPHS:
  COPPICE_CUDA_OVERLAP:
  COPPICE_SHARING:
  COPPICE_POWER_SENSORS:
  COPPICE_LOG_LEVEL:
  COPPICE_LOG_FORMAT:

x-container: &container
  image: coppice:cpu
  pull_policy: never # `download` builds it
  user: "10001:${MODELS_GID:-10001}"
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local}

# They start in any order, and meet in the run folder.
x-service: &service
  <<: *container
  depends_on:
    download: {condition: service_completed_successfully}
  environment: *options
  volumes:
    - run:/run/coppice
    - ${MODELS:-models}:/models:ro
  restart: unless-stopped
  # A sum: the drain, as long again for the disk cache to be saved, and a margin.
  stop_grace_period: ${COPPICE_DRAIN_TIMEOUT:-30}s${COPPICE_DRAIN_TIMEOUT:-30}s15s

x-health: &health
  interval: 10s
  timeout: 5s
  retries: 3
  start_period: 15m # for a large model to load

services:
  download:
    <<: *container
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        BUILD_IMAGE: ${BUILD_IMAGE:-debian:13-slim}
        RUNTIME_IMAGE: ${RUNTIME_IMAGE:-debian:13-slim}
    command: [coppice, download]
    # The others get only the names above. This one refuses a misspelled name for them all.
    env_file: [{path: .env, required: false}]
    environment:
      <<: *options
      COPPICE_API_KEY: ""
      HF_TOKEN:
      HF_ENDPOINT:
      HF_HUB_OFFLINE:
    volumes:
      - ${MODELS:-models}:/models

  gateway:
    <<: *service
    command: [coppice-gateway]
    environment:
      <<: *options
      COPPICE_HOST: 0.0.0.0
      COPPICE_PORT: 8080
      COPPICE_PUBLISHED_HOST: ${COPPICE_HOST:-127.0.0.1}
      COPPICE_API_KEY:
    ports:
      - ${COPPICE_HOST:-127.0.0.1}:${COPPICE_PORT:-8080}:8080
    healthcheck: {<<: *health, test: [CMD, coppice, health, gateway]}

  tokenizer:
    <<: *service
    command: [coppice-tokenizer]
    network_mode: none
    healthcheck: {<<: *health, test: [CMD, coppice, health, tokenizer]}

  cache:
    <<: *service
    command: [coppice-cache]
    network_mode: none
    volumes:
      - run:/run/coppice
      - ${MODELS:-models}:/models:ro
      - prefixes:/var/lib/coppice # with COPPICE_DISK_CACHE=/var/lib/coppice
    healthcheck: {<<: *health, test: [CMD, coppice, health, cache]}

  prefill:
    <<: *service
    command: [coppice-prefill]
    network_mode: none
    scale: ${COPPICE_PREFILL_WORKERS:-1}
    healthcheck: {<<: *health, test: [CMD, coppice, health, prefill]}

  decode:
    <<: *service
    command: [coppice-decode]
    network_mode: none
    scale: ${COPPICE_DECODE_WORKERS:-1}
    healthcheck: {<<: *health, test: [CMD, coppice, health, decode]}

volumes:
  models:
  prefixes:
  run: # in memory, since each service writes its pulse there all the time
    driver_opts: {type: tmpfs, device: tmpfs, o: "uid=10001,gid=10001,mode=0700"}
