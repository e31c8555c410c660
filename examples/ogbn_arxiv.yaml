# ogbn-arxiv on neighbourhoods. `test_acc` is OGB's metric. Citations point one way, so add their reverses:
#   scalegnn convert dataset/ogbn_arxiv arxiv.store --undirected
#   scalegnn fit --config examples/ogbn_arxiv.yaml --data.data arxiv.store
#   scalegnn test --data.data arxiv.store --ckpt_path lightning_logs/version_0/checkpoints/best.ckpt
model:
  architecture: sage
  dropout: 0.5
  lr: 0.003
data:
  batch_size: 1024
  num_neighbors: [15, 10, 5]
trainer:
  max_epochs: 30
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val_acc, mode: max, filename: best}
