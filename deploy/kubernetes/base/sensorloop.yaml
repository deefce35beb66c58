# The settings and jobs of every host; see docs/configuration.md. hosts.yaml sets the data folder,
# the addresses, TLS and Redis.
log_level: info
# Part of the pod's memory, which hosts.yaml has to request.
shared_memory_mib: 2048
jobs: []
