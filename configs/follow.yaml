# `fm` on files as they appear in a folder, until it is stopped. Rare values get no row, and old ones lose theirs.
#   mkdir logs && sparsemill data synth criteo --scale 0.01 --out logs/first.tsv
#   sparsemill train -c configs/follow.yaml --data logs --out runs/online --resume
data:
  follow: true
model:
  kind: fm
tables:
  min_count: 3
  expire_after: 100000
checkpoint:
  every: 1m
