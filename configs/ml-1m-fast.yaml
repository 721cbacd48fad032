# The default NeuMF's quality on MovieLens-1M, in a few seconds. Chosen with `--set data.validation=last`.
data:
  source: ml-1m
  holdout: last
  min_rating: none
model:
  kind: mf
  factors: 64
train:
  epochs: 4
  optimizer: adagrad
  lr: 0.6
  schedule: linear
  embedding_l2: 0.006
eval:
  negatives: 99
