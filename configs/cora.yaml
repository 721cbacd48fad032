# `sage` on Cora's citation graph, in OGB's layout. The settings were chosen on its validation nodes, and also do well
# on Pubmed's.
#   sparsemill train -c configs/cora.yaml --data cora/
model:
  kind: sage
  layers: [64, 64]
  fanout: [25, 10, 10]
train:
  epochs: 100
  lr: 0.01
  weight_decay: 0.015
eval:
  every: 5
