# The default NeuMF on MovieLens-25M, in one process on all cores. Downloads the data once.
data:
  source: ml-25m
  holdout: last
  min_rating: none
model:
  kind: neumf
eval:
  negatives: 99
