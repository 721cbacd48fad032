# Rows through a server and a cache; dense weights by all-reduce. Needs a build with `--features mpi`.
data:
  source: demo
cluster:
  mode: hybrid
  servers: 1
  workers: 2
  cache: {policy: lfuopt, bound: 3}
