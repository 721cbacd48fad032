# `sasrec` on MovieLens-1M's `user item` lines in time order. The settings were chosen on validation.
#   sparsemill train -c configs/ml-1m-sasrec.yaml --data ml-1m.txt
data:
  holdout: last
  validation: last
model:
  kind: sasrec
train:
  epochs: 20
eval:
  every: 5
