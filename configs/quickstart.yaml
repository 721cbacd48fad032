# A small cluster on this machine, on built-in synthetic data. Needs no download.
data:
  source: demo
train:
  epochs: 5
cluster:
  servers: 2
  workers: 2
