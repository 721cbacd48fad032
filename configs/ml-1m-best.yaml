# The best quality on MovieLens-1M: a biased dot product, after Rendle et al. (2020), "Neural Collaborative
# Filtering vs. Matrix Factorization Revisited". docs/benchmarks.md says how the settings were chosen.
data:
  source: ml-1m
  holdout: last
  min_rating: none
  negatives: 8
model:
  kind: mf
  factors: 192
train:
  epochs: 50
  lr: 0.001
  schedule: linear
  embedding_l2: 0.006
eval:
  every: 10
  negatives: 99
