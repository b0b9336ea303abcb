# Prometheus and a Grafana dashboard. compose.yaml and compose.cpu.yaml include this:
#
#   docker compose --profile monitoring up -d
#
# Neither asks for a password, so both stay on loopback whatever COPPICE_HOST says.

x-monitor: &monitor
  profiles: [monitoring]
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local}

services:
  prometheus:
    <<: *monitor
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    user: nobody
    command:
      - --config.file=/etc/prometheus/coppice.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.size=1GB
    configs:
      - {source: prometheus, target: /etc/prometheus/coppice.yml}
    volumes:
      - prometheus:/prometheus
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

  grafana:
    <<: *monitor
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.1.0}
    user: "472"
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # as a viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/coppice.json
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/coppice.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/coppice.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/coppice.json:ro
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]

configs:
  prometheus: # here, since Prometheus would not take the key from a variable
    content: |
      global:
        scrape_interval: 5s
      scrape_configs:
        - job_name: coppice
          authorization:
            credentials: |-
              ${COPPICE_API_KEY:-none}
          static_configs:
            - targets: ["gateway:8080"]

volumes:
  prometheus:
