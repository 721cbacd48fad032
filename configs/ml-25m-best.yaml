# ml-1m-best.yaml's recipe, shortened for MovieLens-25M. It was tuned on MovieLens-1M's validation split, and has
# never run on the real 25M ratings. So it keeps the epoch that is best on their own validation split.
data:
  source: ml-25m
  holdout: last
  min_rating: none
  negatives: 8
  validation: last
model:
  kind: mf
  factors: 192
train:
  epochs: 7
  lr: 0.002
  schedule: linear
  embedding_l2: 0.006
eval:
  negatives: 99
