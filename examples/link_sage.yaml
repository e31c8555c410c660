# A typed SAGE link predictor on samples drawn by edge: some pairs, their ends, and uniform nodes around them.
#   scalegnn fit --config examples/link_sage.yaml --data.data shop.store
model:
  class_path: lightning_scalegnn.models.LinkSAGE
  init_args: {channels: 64, num_layers: 2}
data:
  batch_size: 16384
  edge_batch_size: 16384
  neg_sampling: binary
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 5
