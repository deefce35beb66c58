# The settings and jobs of compose.yaml's services; see docs/configuration.md. To use a file of your
# own, set SENSORLOOP_CONFIG to its path. Ports, the data folder and Redis are set by compose.yaml.
log_level: info
jobs: []
