# ogbn-mag, whose papers are classified. `test_acc` is OGB's metric. The other types have no features, and get tables.
#   scalegnn convert dataset/ogbn_mag mag.store --undirected
#   scalegnn fit --config examples/ogbn_mag.yaml --data.data mag.store
#   scalegnn test --config examples/ogbn_mag.yaml --data.data mag.store --ckpt_path PATH
model:
  class_path: lightning_scalegnn.models.TypedNodeClassifier
  init_args: {hidden_channels: 128, num_layers: 2, dropout: 0.5}
data:
  batch_size: 1024
  num_neighbors: [10, 10]
trainer:
  max_epochs: 10
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val_acc, mode: max, filename: best}
