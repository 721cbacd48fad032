# `sage` on Pubmed's citation graph, in OGB's layout. The settings were chosen on its validation nodes.
#   sparsemill train -c configs/pubmed.yaml --data pubmed/
model:
  kind: sage
  layers: [64]
  fanout: [25, 10]
train:
  epochs: 100
  lr: 0.01
  weight_decay: 0.003
eval:
  every: 5
