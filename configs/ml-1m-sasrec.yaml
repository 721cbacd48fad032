# `sasrec` on MovieLens-1M's `user item` lines in time order. The settings were chosen on validation.
#   sparsemill train -c configs/ml-1m-sasrec.yaml --data ml-1m.txt
data:
  holdout: last
  validation: last
model:
  kind: sasrec
  heads: 2
  expansion: 2
  dropout: 0.15
  temperature: 0.1
train:
  epochs: 50
eval:
  every: 10
