# The default NeuMF on MovieLens-25M, in one process on all cores. Downloads the data once.
data:
  source: ml-25m
