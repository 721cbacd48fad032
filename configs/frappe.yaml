# `deepfm` on Frappe's app use, in the BARS benchmark's split. The settings were chosen on its validation rows.
#   sparsemill train -c configs/frappe.yaml --data frappe/train.csv.gz \
#     --set data.validation=frappe/valid.csv.gz --set data.test=frappe/test.csv.gz
data:
  features:
    categorical: [2, 3, 4, 5, 6, 7, 8, 9, 10, 11]
model:
  kind: deepfm
  dropout: 0.3
  init_std: 0.1
train:
  epochs: 30
  lr: 0.007
  schedule: linear
  embedding_l2: 0.0002
eval:
  every: 5
