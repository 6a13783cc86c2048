# On the host's network, since a run serves its metrics on loopback. Both listen on loopback too.
services:
  prometheus:
    image: prom/prometheus:v3.5.0
    network_mode: host
    restart: unless-stopped
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
  grafana:
    image: grafana/grafana:12.1.0
    network_mode: host
    restart: unless-stopped
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/torchkiln.json
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/torchkiln.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/torchkiln.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/torchkiln.json:ro
      - grafana:/var/lib/grafana
volumes:
  prometheus:
  grafana:
