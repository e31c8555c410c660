# ogbn-products on samples of about a quarter of the nodes. `test_acc` is OGB's metric.
#   scalegnn fit --config examples/ogbn_products.yaml --data.data dataset/ogbn_products
#   scalegnn test --data.data dataset/ogbn_products --ckpt_path lightning_logs/version_0/checkpoints/best.ckpt
model:
  architecture: residual_gcn
data:
  batch_size: 612500
trainer:
  max_epochs: 100
  check_val_every_n_epoch: 5
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val_acc, mode: max, filename: best}
