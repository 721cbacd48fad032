# GraphLearn's job: `sage` on ogbn-products, with the graph cut over two servers. It downloads 1.4 GB once.
# It has run only on a synthetic graph of that shape, and never on the real one.
#   sparsemill train -c configs/ogbn-products.yaml
data:
  source: ogbn-products
model:
  kind: sage
  layers: [256, 256]
  fanout: [15, 10, 5]
train:
  epochs: 10
  batch_size: 512
  lr: 0.003
cluster:
  servers: 2
  workers: 2
