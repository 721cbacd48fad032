# The quickest way through a parameter server: each worker caches the item rows.
data:
  source: demo
cluster:
  servers: 1
  workers: 2
  cache: {policy: lookahead, bound: 100}
