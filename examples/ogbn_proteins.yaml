# ogbn-proteins. `test_auroc`, the mean over the 112 labels, is OGB's metric. The graph has no node features, so the
# model takes the mean of each node's edge features.
#   scalegnn fit --config examples/ogbn_proteins.yaml --data.data dataset/ogbn_proteins
#   scalegnn test --data.data dataset/ogbn_proteins --ckpt_path lightning_logs/version_0/checkpoints/best.ckpt
model:
  architecture: sage
  dropout: 0.0
  lr: 0.01
data:
  batch_size: 16384
trainer:
  max_epochs: 200
  check_val_every_n_epoch: 5
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val_auroc, mode: max, filename: best}
