# `sasrec` on a shop's short histories: Amazon Beauty, as a list for each user. The settings were chosen with
# `data.validation: last`, which is left out here so that each user's second-last item is trained on too.
#   sparsemill train -c configs/beauty-sasrec.yaml --data beauty.txt --set data.layout=lists
data:
  holdout: last
  negatives: 1024
model:
  kind: sasrec
  factors: 128
  blocks: 1
  max_length: 50
  dropout: 0.6
  temperature: 0.08
train:
  epochs: 20
  batch_size: 2048
eval:
  every: 20
  users: all
