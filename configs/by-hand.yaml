# For daemons started one by one, which need to know the scheduler's port; see docs/cluster.md.
data:
  source: demo
cluster:
  servers: 1
  workers: 2
  consistency: bsp
  scheduler: 127.0.0.1:7070
