# `dlrm` in one pass over a log in Criteo's layout: a label, 13 numbers and 26 codes, with tabs and no header.
# The sizes are those that DLRM's authors use for the Kaggle set. It has run only on a synthetic log and a small sample.
#   sparsemill data synth criteo --scale 0.05 --out criteo.tsv
#   sparsemill train -c configs/criteo.yaml --data criteo.tsv
data:
  holdout: 2%
  validation: none
model:
  kind: dlrm
  factors: 16
  bottom_layers: [512, 256, 64]
  layers: [512, 256]
train:
  epochs: 1
  batch_size: 2048
  optimizer: rowwise_adagrad
  lr: 0.01
