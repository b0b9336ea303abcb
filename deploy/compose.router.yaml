# SGLang Model Gateway in front of several boards, each of which runs a whole server.
#
#   REPLICAS="http://127.0.0.1:8080 http://BOARD:8080" docker compose -f compose.router.yaml up -d
#
# The router drops cache_salt, so all its clients share one cache; see docs/reference/deploy.md.
name: coppice-router

services:
  router:
    image: coppice-router
    pull_policy: never
    build: {context: ., dockerfile: router.Dockerfile}
    # With its own thresholds, it would send all of a few conversations to one replica. Its circuit
    # breaker holds a client's error against the replica, so quick health checks find a dead one
    # instead, and the retries outlast them.
    command: >-
      python -m sglang_router.launch_router
      --worker-urls ${REPLICAS:-http://127.0.0.1:8080}
      --host ${ROUTER_HOST:-127.0.0.1} --port ${ROUTER_PORT:-30000}
      --prometheus-host 127.0.0.1 --prometheus-port ${ROUTER_METRICS_PORT:-29000}
      --policy cache_aware --cache-threshold 0.6 --balance-abs-threshold 1
      --disable-circuit-breaker --health-check-interval-secs 1 --health-failure-threshold 2
      --retry-initial-backoff-ms 500 --retry-backoff-multiplier 2
      --shutdown-grace-period-secs 30
    network_mode: host # to reach a replica on this board's loopback
    user: "10001:10001"
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging: {driver: local}
    restart: unless-stopped
    stop_grace_period: 45s
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import sys, urllib.request; urllib.request.urlopen(sys.argv[1])
        - http://${ROUTER_HOST:-127.0.0.1}:${ROUTER_PORT:-30000}/readiness
