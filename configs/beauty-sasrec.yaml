# `sasrec` on a shop's short histories: Amazon Beauty, as a list for each user. The settings were chosen on validation.
#   sparsemill train -c configs/beauty-sasrec.yaml --data beauty.txt --set data.layout=lists
data:
  holdout: last
  validation: last
model:
  kind: sasrec
  max_length: 50
  dropout: 0.5
train:
  epochs: 20
eval:
  every: 5
