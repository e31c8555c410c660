# ogbn-arxiv on the whole graph. `test_acc` is OGB's metric. Citations point one way, so add their reverses:
#   scalegnn convert dataset/ogbn_arxiv arxiv.store --undirected
#   scalegnn fit --config examples/ogbn_arxiv.yaml --data.data arxiv.store
#   scalegnn test --data.data arxiv.store --ckpt_path lightning_logs/version_0/checkpoints/best.ckpt
model:
  architecture: residual_gcn
  dropout: 0.5
  lr: 0.003
trainer:
  max_epochs: 500
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val_acc, mode: max, filename: best}
