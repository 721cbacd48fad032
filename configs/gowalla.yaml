# `pooled` on Gowalla's check-ins, in LightGCN's split. The settings were chosen on a tenth of the training file.
#   sparsemill train -c configs/gowalla.yaml --data gowalla/train.txt --set data.test=gowalla/test.txt
data:
  layout: lists
  # The lists are sorted by id.
  order: none
  negatives: 1024
model:
  kind: pooled
  temperature: 0.1
  balance: 0
train:
  epochs: 16
  lr: 0.02
  schedule: linear
eval:
  k: 20
  every: 8
  users: all
