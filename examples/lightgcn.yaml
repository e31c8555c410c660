# LightGCN on user-item pairs: each step propagates over the whole graph, and scores a batch of its edges.
#   scalegnn fit --config examples/lightgcn.yaml --data.data pairs.npz
model:
  class_path: lightning_scalegnn.models.LightGCN
  init_args: {channels: 64, num_layers: 3, lr: 0.05, l2: 0.001}
data:
  edge_batch_size: 131072
  neg_sampling: triplet
  neg_amount: 4
trainer:
  max_epochs: 70
  check_val_every_n_epoch: 10
